"""`find_nan` blames the op whose NaN or inf reaches a result, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxtrans
from jaxtrans import find_nan

X = np.float32([4, -1, 0, 9])


def softplus(x):
    return jnp.log(1 + jnp.exp(x))


def test_the_report_for_the_softplus_gradient():
    place = f"{__file__}:{softplus.__code__.co_firstlineno + 1}"
    assert find_nan(jax.grad(softplus), 1.0) is None
    assert str(find_nan(jax.value_and_grad(softplus), 100.0)).splitlines() == [
        f"inf arises in the forward pass at {place}",
        "    jnp.exp(x)",
        "    exp(100.0) = inf",
        f"It becomes nan in the backward pass at {place}",
        "    jnp.exp(x)",
        "    mul(0.0, inf) = nan",
        "It reaches result[0], result[1]",
        "It is an overflow",
        "result[0] is inf, and should be 100",
        "In the source, replace jnp.log(1 + jnp.exp(x)) with",
        "    jax.nn.softplus(x)",
        "--stabilize (stabilize=True) mends it",
        "--widen (widen=True) mends it",
    ]


DISCARDED = {
    "where": lambda x: jnp.where(x > 0, jnp.log(x), 0),
    "index": lambda x: jnp.log(x)[::3],
    "lookup": lambda x: jnp.log(x)[jnp.argmax(x)],
    "overwritten": lambda x: jnp.log(x).at[1:3].set(0),
    "max": lambda x: jnp.log(jnp.abs(x)).max(),
    "exp": lambda x: jnp.exp(jnp.log(jnp.abs(x))),
    "branch": lambda x: lax.cond(x[0] > 0, jnp.abs, jnp.log, x),
    "sort": lambda x: jnp.sort(jnp.sqrt(x))[:3],
    "row": lambda x: (jnp.log(x)[:, None] @ x[None, :])[3],
    "convolution": lambda x: jnp.convolve(jnp.sqrt(x), x[:2], "valid")[2],
    "cumsum": lambda x: jnp.cumsum(jnp.log(x))[0],
    "call": lambda x: jax.jit(jnp.log)(x)[0],
    "rows of a scan": lambda x: lax.map(jnp.log, x)[3],
}


@pytest.mark.parametrize("name", DISCARDED)
def test_what_is_discarded_is_not_blamed(name):
    def spoiled(x):
        return DISCARDED[name](x).sum() + jnp.arcsin(x[3])

    assert find_nan(DISCARDED[name], X) is None
    finding = find_nan(spoiled, X)
    assert (finding.op, finding.operands, finding.expression) == ("asin", ("9.0",), "jnp.arcsin(x[3])")


MOVES = [
    lambda v: v[::-1],
    lambda v: v.reshape(2, 3).T.ravel(),
    lambda v: jnp.roll(v, 2),
    lambda v: v[jnp.array([5, 0, 0, 3, 1, 2])],
    lambda v: jnp.pad(v[1:], (0, 1)),
    lambda v: v.at[jnp.array([1, 4])].add(v[2:4]),
    lambda v: v.at[0].set(v[3]),
    lambda v: jnp.where(jnp.arange(6) % 2 == 0, v, 1.0),
    lambda v: jnp.cumsum(v),
    lambda v: (v.reshape(3, 2) @ jnp.ones((2, 2))).ravel(),
    lambda v: jnp.convolve(v, jnp.ones(2), "same"),
    lambda v: lax.scan(lambda last, x: (x, last), 1.0, v)[1],
]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(MOVES), max_size=3), st.permutations(range(6)), st.integers(0, 5))
def test_blame_follows_the_element(moves, places, kept):
    def f(x, y):
        v = jnp.log(x) + jnp.sqrt(y)
        for move in moves:
            v = move(v)
        return v[kept]

    good = np.ones(6, np.float32)
    x, y = (np.where(np.arange(6) == place, -good, good) for place in places[:2])
    want = "log" if np.isnan(f(x, good)) else "sqrt" if np.isnan(f(good, y)) else None
    assert getattr(find_nan(f, x, y), "op", None) == want


def test_the_element_that_gets_through_is_shown():
    finding = find_nan(lambda x: jnp.sqrt(x)[2], np.float32([-1, 2, -3]))
    assert (finding.operands, finding.index) == (("-3.0",), (2,))


def test_a_maximum_passes_on_the_inf_of_its_own_sign():
    assert find_nan(lambda x: jnp.maximum(jnp.log(x), 1 / x), 0.0).op == "div"


def test_where_does_not_protect_a_gradient():
    finding = find_nan(jax.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)), 0.0)
    assert (finding.value, finding.expression, finding.becomes_nan.backward) == ("inf", "jnp.sqrt(x)", True)


def shrink(x):
    return jnp.log(x)


LOOPS = {
    "scan": (lambda x: lax.scan(lambda x, _: (shrink(x), None), x, length=9)[0], (3,)),
    "reversed": (lambda x: lax.scan(lambda x, _: (shrink(x), x), x, length=9, reverse=True), (5,)),
    "fori_loop": (lambda x: lax.fori_loop(0, 9, lambda _, x: jax.jit(shrink)(x), x), (3,)),
    "while": (lambda x: lax.while_loop(lambda x: x == x, shrink, x), (3,)),
    "nested": (lambda x: lax.fori_loop(0, 4, lambda _, x: lax.fori_loop(0, 2, lambda _, x: shrink(x), x), x), (1, 1)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_iteration(name):
    f, iterations = LOOPS[name]
    finding = find_nan(f, 10.0)
    assert (finding.iterations, finding.line) == (iterations, shrink.__code__.co_firstlineno + 1)
    assert f"loop iteration {iterations[0]}" in str(finding)


def test_backward_pass_of_a_scan():
    finding = find_nan(jax.grad(lambda xs: lax.map(lambda x: jnp.where(x > 0, jnp.log(x), 0), xs).sum()), X)
    assert (finding.backward, finding.iterations, finding.expression) == (True, (2,), "jnp.log(x)")


def test_arguments_and_constants():
    def f(params, scale, *, used):
        return params["w"][used] * scale

    arguments = {"w": np.float32([1, np.nan])}, 2.0
    assert find_nan(f, *arguments, kwargs={"used": 0}, static_argnames="used") is None
    assert str(find_nan(f, *arguments, kwargs={"used": 1})).startswith("The argument params['w'][1] is already nan\n")
    assert str(find_nan(lambda x: (x, -jnp.inf), 1.0)).startswith(
        "A result is the constant -inf\nIt reaches result[1]\n"
    )
    with pytest.raises(jaxtrans.TranspileError, match="only a type was given for x"):
        find_nan(softplus, jax.ShapeDtypeStruct((), np.float32))


def test_other_kinds_of_op_and_dtype():
    assert find_nan(jnp.linalg.cholesky, -np.eye(2, dtype=np.float32)).op == "cholesky"
    assert find_nan(lambda x, i: jnp.take(x, i), X, np.int32([7])).value == "nan"
    assert find_nan(lambda x: x.astype(jnp.float16) + 1, 1e6).op == "convert"
    assert find_nan(lambda x: jnp.log(x)[::-1], X.astype(jnp.bfloat16)).op == "log"
    assert find_nan(lambda z: jnp.abs(z / z), X.astype(np.complex64)).op == "div"
    assert find_nan(lambda key: jnp.sqrt(jax.random.normal(key, (20,))), jax.random.key(0)).op == "sqrt"


def distances(x):
    distance = jnp.linalg.norm(x[:, None, None] - x[:, None], axis=-1)
    return jnp.where(jnp.eye(4, dtype=bool), 0, 1 / distance)


ADVICE = [
    (lambda x: jnp.where(x < 2, x, 4 * jnp.sqrt(x / 2)), "masked", "jnp.sqrt(jnp.where(x < 2, 1.0, x / 2))"),
    (lambda x: jnp.where(x != 0, jnp.sin(x) / x, 1), "masked", "jnp.sin(x) / jnp.where(x != 0, x, 1.0)"),
    (lambda x: jnp.where(abs(x) < 1, jnp.arcsin(x), 0), "masked", "jnp.arcsin(jnp.where(abs(x) < 1, x, 0.0))"),
    (lambda x: jnp.log(jnp.exp(20 * x).sum()), "overflow", "jax.nn.logsumexp(20 * x)"),
    (lambda x: jnp.log(jnp.cosh(x + 99)), "overflow", "jnp.logaddexp(x + 99, -(x + 99)) - jnp.log(2)"),
    (lambda x: jnp.linalg.norm(x - X) ** 2, "singular", "jnp.sum((x - X) ** 2)"),
]


@pytest.mark.parametrize(("f", "kind", "change"), ADVICE)
def test_what_stabilize_mends_has_advice_for_the_users_line(f, kind, change):
    finding = find_nan(jax.grad(lambda x: f(x).sum()), X)
    assert (finding.kind, finding.stabilize_mends) == (kind, True)
    assert f"\n    {change}" in finding.advice


def test_a_mask_on_another_line_gets_no_edit():
    finding = find_nan(jax.grad(lambda x: distances(x).sum()), X)
    assert (finding.kind, finding.advice) == ("masked", "--stabilize (stabilize=True) mends it")


@pytest.mark.parametrize(
    ("f", "kind"),
    [(jnp.sqrt, "domain"), (lambda x: jnp.cos(jnp.sqrt(abs(x))), "singular"), (lambda x: jnp.exp(99 * x), "overflow")],
)
def test_what_stabilize_does_not_mend(f, kind):
    finding = find_nan(jax.grad(lambda p: f(p["w"]).sum() + p["b"]), {"w": X - (kind == "domain") / 2, "b": 1.0})
    assert (finding.kind, finding.stabilize_mends, finding.results) == (kind, False, ("result['w']",))
