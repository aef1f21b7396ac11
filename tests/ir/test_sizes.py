import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrans import ArgumentError, UnsupportedError
from jaxtrans.ir import Type, dims, dtype_of, sizes


def types(*shapes):
    return [Type(tuple(map(dims.parse, shape.split(", "))), dtype_of("float32")) for shape in shapes]


@settings(derandomize=True, max_examples=50)
@given(*[st.integers(1, 50)] * 3, st.integers(0, 9))
def test_solve_recovers_the_sizes(n, m, scale, offset):
    wanted = types("n*m, m+n", f"4, {scale}*n+{offset}")
    assert sizes.solve(wanted, [(n * m, m + n), (4, scale * n + offset)]) == {"n": n, "m": m}


def test_definitions_prefer_a_bare_variable_and_come_in_order():
    first, second = sizes.definitions(types("2*n, 3*m+n", "n"))
    assert (first.name, first.leaf, first.axis) == ("n", 1, 0)
    assert (second.name, second.leaf, second.axis) == ("m", 0, 1)
    assert str(second.formula(dims.variable("size"))) == "floordiv(-n + size, 3)"


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 4), (7,)], r"y has the shape \(7,\).*f32\[2\*n\].*n = 3 from axis 0 of x"),
        ([(3, 5), (6,)], r"x has the shape \(3, 5\)"),
        ([(3,), (6,)], r"x has the shape \(3,\)"),
        ([(0, 4), (0,)], "at least 1"),
    ],
)
def test_contradictions(shapes, message):
    with pytest.raises(ArgumentError, match=message):
        sizes.solve(types("n, 4", "2*n"), shapes, ["x", "y"])


def test_sizes_that_cannot_be_told_apart():
    with pytest.raises(UnsupportedError, match="do not determine m, n"):
        sizes.definitions(types("n*m"))
