"""pmap, shard_map and their collectives, against JAX on four devices."""

import os
import runpy
import subprocess
import sys
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.agreement import assert_close
from support.parallel_programs import PROGRAMS, case, mesh, numbers

import jaxtrans
from jaxtrans.interpreter.evaluate import evaluate

ON_CPP = ["index_groups", "groups_that_disagree", "loops_with_collectives"]
CASES = [(name, target) for name in PROGRAMS for target in ["python", "numpy", *["cpp"] * (name in ON_CPP)]]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_program_gives_the_result_of_jax(name, target):
    f, args, expected = case(name)
    assert_close(jaxtrans.transpile(f, *args, target=target)(*args), expected, 0, 0)


@st.composite
def specs(draw):
    order = draw(st.permutations("ab"))
    places = [draw(st.sampled_from([0, 1, None])) for _ in order]
    return P(*(tuple(name for name, place in zip(order, places) if place == axis) or None for axis in range(2)))


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(specs(), specs(), st.sampled_from(["a", "b", ("a", "b"), ("b", "a")]))
def test_any_layout_of_shards(in_spec, out_spec, axes):
    def f(x):
        return x + 10 * lax.axis_index(axes) + lax.all_gather(x, axes)[1]

    mapped = jax.shard_map(f, mesh=mesh(a=2, b=2), in_specs=in_spec, out_specs=out_spec, check_vma=False)
    x = numbers(4, 8)
    expected = jax.jit(mapped)(x)
    # Where the devices' copies differ, the first one counts.
    assert_close(jaxtrans.transpile(mapped, x, target="numpy")(x), np.asarray(expected), 0, 0)


def test_unreduced_arrays_are_sums_over_the_devices():
    explicit = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))

    def f(x, w):
        x, w = jax.reshard(x, P("i")), jax.reshard(w, P(reduced={"i"}))
        scaled = jax.shard_map(lambda x, w: x * w, in_specs=(P("i"), P(reduced={"i"})), out_specs=P("i"))
        return (scaled(x, w) ** 2).sum()

    x, w = numbers(4, 3), numbers(3, seed=1)
    with jax.set_mesh(explicit):
        programs = [jaxtrans.transpile(jax.grad(f, 1), x, w, target=target) for target in ("numpy", "python")]
    for program in programs:
        assert_close(program(x, w), 2 * (x**2).sum(0) * w, 0, 0)


def test_python_output_stays_on_the_devices_and_can_be_differentiated():
    def f(x, w):
        return lax.psum(x * w, "i") * x

    mapped = jax.shard_map(f, mesh=mesh(i=4), in_specs=(P("i"), P()), out_specs=P("i"))
    x, w = numbers(4, 3), numbers(3, seed=1)
    program = jaxtrans.transpile(mapped, x, w)
    assert len(program(x, w).sharding.device_set) == 4
    ours, theirs = (jax.jit(jax.grad(lambda x, w, g=g: g(x, w).sum(), (0, 1)))(x, w) for g in (program, mapped))
    assert_close(ours, theirs, 0, 0)


def test_python_output_keeps_a_derivative_rule_that_holds_a_collective():
    @jax.custom_jvp
    def total(x):
        return lax.psum(x, "i")

    total.defjvp(lambda primals, tangents: (total(*primals), 3 * lax.psum(tangents[0], "i")))
    f, x = jax.pmap(lambda x: total(x) * x, "i"), numbers(4, 3)
    ours, theirs = (jax.grad(lambda x, g=g: g(x).sum())(x) for g in (jaxtrans.transpile(f, x), f))
    assert_close(ours, theirs, 0, 0)


def test_a_pmap_over_too_many_devices_says_how_to_get_more():
    for count in (5, 8):
        with pytest.raises(jaxtrans.TranspileError, match="--devices"):
            jaxtrans.transpile(jax.pmap(jnp.sin), numbers(count))


def test_python_output_keeps_a_backward_rule_that_sees_a_replicated_value():
    @jax.custom_vjp
    def clipped(w):
        return w

    clipped.defvjp(lambda w: (w, None), lambda _, cotangent: (jnp.clip(cotangent, -2, 2),))

    def f(x, w):
        return lax.psum(lax.scan(lambda total, row: (total + row, None), 0 * x[0], x * clipped(w))[0].sum(), "i")

    mapped = jax.shard_map(f, mesh=mesh(i=4), in_specs=(P("i"), P()), out_specs=P())
    x, w = numbers(8, 3), numbers(3, seed=1)
    assert_close(jax.grad(jaxtrans.transpile(mapped, x, w), 1)(x, w), np.clip(x.sum(0), -2, 2), 0, 0)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_python_output_takes_arrays_that_are_already_sharded(kind):
    own = jax.sharding.Mesh(np.array(jax.devices()[::-1]), ("i",), axis_types=(kind,))
    mapped = jax.shard_map(lambda x: x - lax.pmax(x, "i"), mesh=own, in_specs=P("i"), out_specs=P("i"))
    x = jax.device_put(numbers(4, 3), NamedSharding(own, P("i")))

    def f(x):
        place = jax.reshard if kind == jax.sharding.AxisType.Explicit else lax.with_sharding_constraint
        return place(mapped(2 * x), NamedSharding(own, P())).T + 1

    assert_close(jaxtrans.transpile(f, x)(x), f(x), 0, 0)


def test_python_output_keeps_sharding_constraints():
    def f(x):
        return lax.with_sharding_constraint(2 * x, NamedSharding(mesh(a=2, b=2), P("b", "a")))

    x = numbers(4, 4)
    result = jax.jit(jaxtrans.transpile(f, x))(x)
    assert result.sharding.spec == P("b", "a")
    assert_close([result, jaxtrans.transpile(f, x, target="numpy")(x)], [2 * x, 2 * x], 0, 0)


def test_python_output_says_how_many_devices_it_needs(tmp_path):
    jaxtrans.transpile(jax.pmap(jnp.sin), numbers(4), name="waves").save(tmp_path)
    script = "import numpy, waves; waves.waves(numpy.ones(4))"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "runs on 4 devices, but JAX has 1" in result.stderr


def test_an_unsupported_op_is_reported_with_its_own_line():
    def f(x):
        y = x + 1
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), np.float32), y)

    for target in ("python", "numpy"):
        with pytest.raises(jaxtrans.UnsupportedError, match=f"test_parallel.py:{f.__code__.co_firstlineno + 2}"):
            jaxtrans.transpile(jax.pmap(f), numbers(4), target=target)


def test_every_device_prints(capsys):
    def f(x):
        jax.debug.print("{} of {}", x, lax.psum(x, "i"))
        return x

    jaxtrans.transpile(jax.pmap(f, "i"), np.arange(4), target="numpy")(np.arange(4))
    assert capsys.readouterr().out.splitlines() == [f"{number} of 6" for number in range(4)]


def test_passes_and_the_check_see_through_a_map():
    f, args, expected = case("partly_replicated")
    seen = []
    program = jaxtrans.transpile(f, *args, target="numpy", passes=[lambda module: seen.append(module) or module])
    assert_close(tuple(evaluate(seen[0], *args)), expected, 0, 0)
    assert program.check(*args)


def test_find_nan_looks_inside_a_map():
    def f(x):
        return lax.psum(jnp.log(x), "i")

    assert "log" in str(jaxtrans.find_nan(jax.pmap(f, "i"), np.float32([1, 2, -1, 3])))


def heavy(x, w):
    x = eqx.error_if(x, x[0] > 100, "too large")
    y = jnp.sort(x * w)
    return lax.psum(y[:3], "i"), jnp.cumsum(y) / (x - x)


@pytest.mark.parametrize(("target", "sign"), [("numpy", "ThreadPoolExecutor"), ("cpp", "jt::parallel_for")])
@pytest.mark.filterwarnings("error")
def test_large_shards_run_on_threads(target, sign):
    f, x, w = jax.pmap(heavy, "i", in_axes=(0, None)), numbers(4, 100_000), numbers(100_000, seed=1)
    program = jaxtrans.transpile(f, x, w, target=target)
    assert sign in program.source
    assert sign not in jaxtrans.transpile(f, x[:, :8], w[:8], target=target).source
    assert_close(program(x, w), f(x, w), 0, 0)
    x[2, 0] = 101
    with pytest.raises(RuntimeError, match="too large"):
        program(x, w)


def test_numpy_shards_overlap_in_time(tmp_path, monkeypatch):
    x = numbers(2, 100_000)
    path = jaxtrans.transpile(jax.pmap(jnp.sort), x, target="numpy", name="rows").save(tmp_path)
    both, sort = threading.Barrier(2, timeout=20), np.sort
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(np, "sort", lambda *args, **kwargs: (both.wait(), sort(*args, **kwargs))[1])
    assert_close(runpy.run_path(path)["rows"](x), sort(x), 0, 0)
    assert not both.broken
