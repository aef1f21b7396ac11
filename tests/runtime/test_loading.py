"""Programs that come back: from a pickle, and from saved files."""

import collections
import multiprocessing
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import TARGETS, assert_close, normal

import jaxtrans

State = collections.namedtuple("State", "speed place")
TABLE = normal(3, 6000)


def step(state, key, mode):
    kick = jax.random.uniform(key) if mode == "noisy" else 0
    return State(state.speed + kick, jnp.tanh(state.place @ TABLE).sum(1)), {(1, "a"): 2 * state.speed}


def program_for(target):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3", constraints=["n >= 2"]), np.float32)
    return jaxtrans.transpile(step, State(1.0, rows), jax.random.key(0), "noisy", target=target)


def test_a_spawned_process_runs_programs_of_every_target():
    arguments = State(2.0, normal(4, 3)), np.uint32([0, 7]), "noisy"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results = pool.starmap(operator.call, [(program_for(target), *arguments) for target in TARGETS])
    assert_close(results, [jax.jit(step, static_argnums=2)(*arguments)] * len(TARGETS), 1e-3)


def test_a_pickled_program_needs_no_original(tmp_path):
    with jax.enable_x64(True):
        program = jaxtrans.transpile(lambda x: {"y": x / 3}, 1.0, target="cpp", name="third")
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(program))))
    assert copy(1.0) == {"y": 1 / 3} and copy.source == program.source
    assert jaxtrans.load(copy.save(tmp_path))(x=2) == {"y": 2 / 3}
    with jax.enable_x64(True):
        assert jax.jit(copy.as_jax())(1.0) == {"y": 1 / 3}
    with pytest.raises(jaxtrans.TranspileError, match="pickled"):
        copy.check()


@pytest.mark.parametrize("target", TARGETS)
def test_a_saved_program_loads_with_its_edits_and_trees(target, tmp_path):
    path = program_for(target).save(tmp_path, example=False)
    path.write_text(path.read_text().replace("2.0", "5.0"))
    key, place = jax.random.key(3), normal(5, 3)
    function, want = jaxtrans.load(tmp_path), step(State(2.0, place), key, "noisy")[0]._asdict()
    got = function({"speed": 2.0, "place": place}, key=key if target == "python" else jax.random.key_data(key))
    assert_close(got, (jax.tree.map(np.float32, want), {(1, "a"): np.float32(10)}), 1e-3)


def test_a_loaded_program_checks_its_arguments(tmp_path):
    function = jaxtrans.load(program_for("cpp").save(tmp_path / "other.cpp"))
    for place, message in [(normal(1, 3), "n >= 2"), (normal(2, 4), "place")]:
        with pytest.raises(jaxtrans.ArgumentError, match=message):
            function({"speed": 2.0, "place": place}, np.uint32([0, 1]))


def test_a_folder_needs_one_program(tmp_path):
    with pytest.raises(jaxtrans.TranspileError, match="no record"):
        jaxtrans.load(tmp_path)
    for function in (jnp.negative, jnp.square):
        jaxtrans.transpile(function, 1.0, target="numpy").save(tmp_path)
    with pytest.raises(jaxtrans.TranspileError, match="several programs"):
        jaxtrans.load(tmp_path)


def test_a_users_own_project_file_is_left_alone(tmp_path):
    (tmp_path / "pyproject.toml").write_text("# mine")
    jaxtrans.transpile(jnp.square, 1.0, target="numpy").save(tmp_path, overwrite=True)
    assert (tmp_path / "pyproject.toml").read_text() == "# mine"


def test_a_notebook_shows_the_source_as_text():
    html = jaxtrans.transpile(lambda tree: tree["<b>"] + 1, {"<b>": 1.0})._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html and ">def</span>" in html
