import re
import threading
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxtrans import BuildError, TranspileError, ir, transpile
from jaxtrans_numpy import NumpyBackend

F32 = np.float32
softplus_gradient = jax.grad(lambda x: jnp.log(1 + jnp.exp(x)))


@pytest.fixture
def running(monkeypatch):
    """A program for `f` whose backend runs `implementation` instead."""

    def make(implementation, f, *args, **options):
        program, load = transpile(f, *args, target="numpy", **options), NumpyBackend.load

        def load_instead(backend, module, path):
            return implementation if module.main.name == program.name else load(backend, module, path)

        monkeypatch.setattr(NumpyBackend, "load", load_instead)
        return program

    return make


def double_in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("implementation", "message"),
    [
        (lambda x: x * F32(2.001), r"result\[\d\] is"),
        (lambda x: 2 * np.abs(x), "generated input"),
        (lambda x: 2 * np.minimum(x, 50), "generated input"),
        (lambda x: np.where(x == -0.5, np.nan, 2 * x), "is nan"),
        (lambda x: 2 * x.astype(float), "dtype float64, not float32"),
        (lambda x: 2 * x[None], "shape"),
        (lambda x: (2 * x,), "structure"),
        (lambda x: x[9], "raises IndexError"),
        (double_in_place, "changes its argument x"),
    ],
)
def test_a_wrong_backend_is_caught(running, implementation, message):
    report = running(implementation, lambda x: 2 * x, np.zeros(4, F32)).check()
    assert (bool(report), report.status) == (False, "differs")
    assert re.search(message, str(report))


def test_the_worst_error_has_its_path(running):
    def wrong(x):
        return {"a": x * F32(1.01), "b": [x, x * F32([1, 1, 1.5])]}

    report = running(wrong, lambda x: {"a": x, "b": [x, x]}, np.ones(3, F32)).check()
    assert (report.path, report.error) == ("result['b'][1][2]", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("f", "implementation", "example"),
    [
        (lambda x: x * 1e-20, lambda x: x * F32(2e-20), F32(0)),
        (lambda x: x * F32([1e4, 1e4, 1]), lambda x: x * F32([1e4, 1e4, 1.1]), np.ones(3, F32)),
        (jnp.log, lambda x: np.nan_to_num(np.log(x), neginf=-np.inf), F32(0)),
        (lambda n: n // 3, lambda n: np.int32(n / 3), np.int32(0)),
        (lambda x: x * 3, lambda x: (x * 3.3).astype(x.dtype), jnp.zeros(8, jnp.bfloat16)),
        (jnp.round, lambda x: np.floor(x + F32(0.5)), np.zeros(8, F32)),
    ],
    ids=["tiny", "small among large", "lost nan", "integer division", "bfloat16", "ties"],
)
def test_subtle_errors_are_caught(running, f, implementation, example):
    assert running(implementation, f, example).check().status == "differs"


def test_float32_arithmetic_in_a_float64_program_is_caught(running):
    with jax.enable_x64(True):
        program = running(lambda x: np.float64(np.sin(F32(x))), jnp.sin, 0.0)
    assert program.check().status == "differs"


@pytest.mark.parametrize(
    ("f", "implementation", "shape"),
    [
        (lambda x: 1 - jnp.tanh(x) ** 2, lambda x: F32(np.cosh(np.float64(x)) ** -2), (2000,)),
        (lambda x: x @ x.T, lambda x: F32(np.float64(x) @ np.float64(x).T), (60, 300)),
        (lambda x: jnp.log(jnp.exp(-abs(x)) * 0.5), lambda x: np.log(np.exp(-abs(x)) * F32(0.5)), (40,)),
        (lambda x: jnp.linalg.eigh(x + x.T)[1], lambda x: -np.linalg.eigh(x + x.T)[1], (5, 5)),
    ],
    ids=["cancellation", "long sums", "subnormals", "eigenvector signs"],
)
def test_rounding_is_no_error(running, f, implementation, shape):
    assert running(implementation, f, jax.ShapeDtypeStruct(shape, F32)).check().status == "agrees"


def test_a_nan_that_comes_from_a_flushed_subnormal_proves_nothing():
    def f(x):
        small = jnp.exp(-x)
        return x, (small * 1e-3) / (small * 2e-3)

    report = transpile(f, 0.0, target="numpy").check(90.0)
    assert report
    assert "nothing is proven about result[1]" in str(report)


def test_chaos_is_not_called_agreement(running):
    def logistic_map(x):
        return lax.fori_loop(0, 200, lambda _, x: 3.9 * x * (1 - x), x)

    report = running(lambda x: F32(0.123), logistic_map, 0.3).check(0.3)
    assert report.status == "inconclusive"
    assert "rounding" in str(report)


def test_eager_results_count(running):
    def depends_on_tracing(x):
        return x + (1 if isinstance(x, jax.core.Tracer) else 2)

    assert running(lambda x: x + 2, depends_on_tracing, 0.0).check(1.0)
    assert not running(lambda x: x + 3, depends_on_tracing, 0.0).check(1.0)


def test_the_users_tolerances(running):
    program = running(lambda x: x * F32(1.00002), lambda x: x, 0.0)
    assert program.check(1.0)
    assert not program.check(1.0, rtol=1e-6)
    assert program.check(1.0, rtol=0, atol=1e-4)
    with pytest.raises(TranspileError, match="negative"):
        program.check(rtol=-1)


def test_the_seed_fixes_the_inputs(running):
    program = running(lambda x: -x, lambda x: x, 0.0)
    assert str(program.check(seed=1)) == str(program.check(seed=1)) != str(program.check(seed=2))


def test_only_nan_proves_nothing():
    report = transpile(lambda x: jnp.sqrt(-1 - x * x), 0.0, target="numpy").check()
    assert (bool(report), report.status) == (False, "inconclusive")
    assert "only NaN" in str(report)
    partly = transpile(lambda x: (x, jnp.sqrt(-1 - x * x)), 0.0, target="numpy").check()
    assert partly
    assert "nothing is proven about result[1]" in str(partly)


def test_an_input_with_a_narrow_domain_is_found():
    assert transpile(lambda a: jnp.linalg.cholesky(a)[-1, -1], np.zeros((6, 6), F32), target="numpy").check()


def test_endless_loops_are_left_out():
    def doubled(x):
        return lax.while_loop(lambda value: value < 100, lambda value: value * 2, x)

    report = transpile(jax.jit(doubled), -1.0, target="numpy").check()
    assert report
    assert "a while loop did not end" in str(report)


def test_compiled_code_is_checked_in_silence(capfd):
    def noisy(x):
        jax.debug.print("x is {}", x)
        return x + 1

    assert transpile(noisy, 1.0, target="cpp").check()
    assert capfd.readouterr() == ("", "")


def test_run_time_errors_must_match(running, capfd):
    def checked(x):
        jax.debug.print("x is {}", x)
        return eqx.error_if(x, x < 0, "negative")

    assert "both raise" in str(transpile(checked, 1.0, target="numpy").check())
    assert "original raises" in str(running(lambda x: x, checked, 1.0).check())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("target", ["python", "numpy"])
def test_verify_tells_a_repair_from_a_mistake(target, tmp_path):
    program = transpile(softplus_gradient, 0.0, target=target)
    path = program.save(tmp_path)

    def edited(line):
        path.write_text(program.source.replace("(x):\n", f"(x):\n    {line}\n", 1))
        return program.verify(path)

    assert program.verify(tmp_path).repairs == 0
    repaired = edited("if x > 87: return 1.")
    assert repaired
    assert repaired.repairs > 0
    assert "finite where JAX gives NaN" in str(repaired)
    assert program.verify(path, 88.0)
    assert "hides the fault" in str(edited("if x > 89: return 2."))
    assert edited("if x > 3: return 1.").status == "differs"
    with pytest.raises(TranspileError, match="no such file"):
        program.verify(tmp_path / "missing.py")


def test_stabilizing_counts_as_agreement():
    report = transpile(lambda x: jnp.log(1 + jnp.exp(x)), 0.0, target="numpy", stabilize=True).check()
    assert report
    assert report.repairs > 0


def test_a_user_pass_changes_the_reference(running):
    def sine_to_cosine(module):
        return ir.rewrite(module, lambda b, op: b.add(replace(op, name="cos")) if op.name == "sin" else None)

    report = transpile(jnp.sin, 0.0, target="numpy", passes=[sine_to_cosine]).check()
    assert report
    assert "your passes" in str(report)
    assert not running(np.sin, jnp.sin, 0.0, passes=[sine_to_cosine]).check()


def test_weak_types_and_keys_reach_the_original_as_traced():
    def f(scale, scales, x, key):
        return scale * scales * x, jax.random.fold_in(key, 1)

    assert transpile(f, 2.0, jnp.full(3, 2.0), jnp.ones(3, jnp.bfloat16), jax.random.key(0), target="numpy").check()


def test_the_report_tells_what_an_edit_leaves_and_takes_any_slope_of_a_kink(tmp_path):
    program = transpile(jax.grad(jnp.linalg.norm), np.ones(3, F32), target="numpy", name="slope")
    path = program.save(tmp_path)
    assert re.search(r"not repaired: .*\[0\., 0\., 0\.\]", str(program.verify(path)))
    path.write_text(path.read_text().replace("(3,))\n", "(3,))\n    if not x.any():\n        return x + 0.5\n"))
    report = program.verify(path)
    assert (bool(report), report.repairs) == (True, 3)
    assert "right by differences" in str(report)


def test_an_iteration_that_diverges_is_no_difference():
    def kepler(mean, eccentricity):
        def newton(state):
            angle, _, count = state
            change = (angle - eccentricity * jnp.sin(angle) - mean) / (1 - eccentricity * jnp.cos(angle))
            return angle - change, change, count + 1

        return lax.while_loop(lambda s: (abs(s[1]) > 1e-6) & (s[2] < 50), newton, (mean, 1.0, 0))[0]

    assert transpile(jax.vmap(kepler), np.ones(4, F32), np.full(4, 0.3, F32), target="numpy").check()


@pytest.mark.parametrize("target", ["python", "numpy"])
def test_an_edit_that_never_returns_differs(tmp_path, monkeypatch, target):
    monkeypatch.setenv("JAXTRANS_VERIFY_SECONDS", "0.5")
    program = transpile(jnp.sin, 1.0, target=target, name="f")
    path = program.save(tmp_path)
    path.write_text(f"{program.source}\n\ndef f(x):\n    while True:\n        pass\n")
    report = program.verify(path)
    assert report.status == "differs" and "has not returned after 0.5 seconds" in report.message
    path.write_text(f"{program.source}\nwhile True:\n    pass\n")
    with pytest.raises(BuildError, match="has not returned"):
        program.verify(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("for (volatile int i = 1; i;) {}", "has not returned"),
        ("__builtin_abort();", "ended its process: Aborted"),
        ("const_cast<float*>(x)[0] += 1;", "changes its argument x"),
    ],
)
def test_edited_cpp_that_misbehaves_differs_and_is_gone(tmp_path, monkeypatch, edit, message):
    monkeypatch.setenv("JAXTRANS_VERIFY_SECONDS", "0.5")
    program = transpile(lambda x: 2 * x, np.ones(3, F32), target="cpp", name="f")
    path, threads = program.save(tmp_path / "f.cpp"), threading.active_count()
    path.write_text(program.source.replace("  return ", f"  {edit}\n  return ", 1))
    report = program.verify(path)
    assert report.status == "differs" and message in report.message and threading.active_count() == threads


def test_a_long_product_may_be_summed_in_any_order_but_not_lose_a_term(tmp_path):
    weights = np.random.default_rng(1).normal(size=(3072, 768)).astype(np.float32) / 55
    x = np.random.default_rng(0).normal(size=(128, 3072)).astype(np.float32)
    program = transpile(lambda x: x @ weights, x, target="numpy", name="layer")
    assert program.check()
    source = program.save(tmp_path, example=False)
    source.write_text(source.read_text().replace("x @ ", "(x + 1e-3 * (np.arange(3072) == 7)).astype(np.float32) @ "))
    assert program.verify(source).status == "differs"
