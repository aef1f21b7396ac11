"""What the output looks like. After a change of style, JAXTRANS_UPDATE_GOLDEN=1 rewrites golden/."""

import ast
import os
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ruff.__main__ import find_ruff_bin
from support.agreement import PYTHON_TARGETS, assert_matches_jax, source_of
from support.golden_programs import PROGRAMS, f32

GOLDEN = Path(__file__).with_name("golden")
OUTPUTS = [(name, target) for name, (_, _, targets) in PROGRAMS.items() for target in targets]


def output(name, target):
    function, args, _ = PROGRAMS[name]
    return source_of(function, *args, target=target)


@pytest.mark.parametrize(("name", "target"), OUTPUTS)
def test_golden_files(name, target):
    """JAX's own derivatives differ between its versions, and then a version has a file of its own."""
    source, common = output(name, target), GOLDEN / f"{name}.{target}.txt"
    own = common.with_suffix(f".jax-{jax.__version_info__[1]}.txt")
    path = own if own.exists() else common
    if os.environ.get("JAXTRANS_UPDATE_GOLDEN"):
        path.write_text(source)
    assert source == path.read_text()


def statements(source):
    main = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"][-1]
    return [node for node in main.body[1:] if "_checked" not in ast.unparse(node)]


def test_a_gradient_is_short_and_has_the_users_names():
    body = statements(output("bond", "numpy"))
    assert len(body) <= 10
    assert {node.targets[0].id for node in body[:-1]} >= {"offset", "distance", "stretch", "d_stretch"}
    assert len(statements(output("train", "numpy"))) <= 32


@pytest.mark.parametrize("command", [["check", "--select", "F,E9"], ["format", "--check"]])
def test_ruff_has_nothing_to_say(command, tmp_path):
    for name in PROGRAMS:
        for target in PYTHON_TARGETS:
            (tmp_path / f"{name}_{target}.py").write_text(output(name, target))
    result = subprocess.run(
        [find_ruff_bin(), *command, "--isolated", "--line-length=120", "--no-cache", tmp_path], capture_output=True
    )
    assert result.returncode == 0, result.stdout.decode()


@pytest.mark.parametrize("target", PYTHON_TARGETS)
@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x, v: x.T @ v, "v @ x"),
        (lambda x, v: x[1:-1], "x[1:-1]"),
        (lambda x, v: x[2, ::2], "x[2, ::2]"),
        (lambda x, v: x * v[:, None], "x * v[:, None]"),
        (lambda x, v: x - x.max(1, keepdims=True), "max(x, axis=1, keepdims=True)"),
        (lambda x, v: x[jnp.argmax(v)], "return x["),
        (lambda x, v: jnp.where(x > 0, x, 2.0), "where(x > 0.0, x, 2.0)"),
        (lambda x, v: jnp.einsum("ij,ij->i", x, x), 'einsum("ij,ij->i", x, x)'),
        (lambda x, v: v - (v[0] - v) / (v * 3), "v - (v[0] - v) / (v * 3.0)"),
        (lambda x, v: (-v) ** 2, "(-v) ** 2"),
        (lambda x, v: x + jnp.eye(5), "eye(5"),
        (lambda x, v: v + -0.5 * v, "v - 0.5 * v"),
    ],
)
def test_idioms(function, text, target):
    assert text in source_of(function, f32(5, 5), f32(5), target=target)


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_a_helper_that_is_called_twice_is_written_once(target):
    source = output("fit", target)
    assert (source.count("def normalize("), source.count("normalize(")) == (1, 3)


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_source_comments_are_an_option(target):
    function, args, _ = PROGRAMS["bond"]
    assert "golden_programs.py" not in output("bond", target)
    commented = source_of(function, *args, target=target, options={"source_comments": True})
    assert ": offset = a - b\n    offset = a - b" in commented


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_awkward_names_and_keys_stay_text(target):
    def lambda_(np, range, table):
        return {key + "\\": value * np + range for key, value in table.items()}

    keys = ['"""', "a\nb", "class", "jnp.x", "#", "ünï", "'"]
    assert_matches_jax(lambda_, 2.0, 3.0, {key: np.float32(len(key)) for key in keys}, target=target)


def test_closed_over_arrays_keep_their_names():
    knots, layers = np.linspace(0, 1, 5), [{"kernel": jnp.arange(300.0).reshape(5, 60)}]
    source = source_of(jax.grad(lambda x: (jnp.sin(x * knots) @ layers[0]["kernel"]).sum()), f32(5))
    assert 'WEIGHTS["knots"]' in source and 'WEIGHTS["layers/0/kernel"]' in source
    assert "KNOTS = np.array(" in source_of(lambda x: x * knots, f32(5))


def test_the_gradient_of_a_loop_keeps_its_names():
    def travel(gains, pushes):
        def step(state, push):
            position, speed = state
            error = push - position
            speed = jnp.sin(speed) + gains["spring"] * error
            position = position + speed
            return (position, speed), None

        return jax.lax.scan(step, (0.0, 0.0), pushes)[0][0]

    source = source_of(jax.grad(travel), {"spring": 0.5}, f32(6))
    assert "error_rows[i] = error" in source
    assert "d_position = np.float32(1.0)\n    d_speed = np.float32(0.0)" in source
    assert 'return {"spring": d_spring}' in source


def test_doubtful_names_are_not_given():
    config = {"scale": np.arange(3.0), "same": np.arange(3.0), "many": dict.fromkeys(range(100_000))}
    config["self"] = config

    def drift(w, start):
        def step(state, _):
            position, time = state
            position = jnp.sin(w * position) + w * time * config["scale"].sum()
            time = time + 0.1
            return (position, time), None

        return (jax.lax.scan(step, (start, 0.0), length=3)[0][0] * config["same"]).sum()

    source = source_of(jax.grad(drift), 0.5, 1.0)
    assert not any(name in source for name in ("d_position =", "d_time", "SCALE")), source
