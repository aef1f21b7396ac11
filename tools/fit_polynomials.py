"""Derives the constants of the C++ runtime's math functions and prints them as jaxtrans/coefficients.h.

Run from the root of the checkout:

    python tools/fit_polynomials.py > templates/jaxtrans_templates/runtime/jaxtrans/coefficients.h
"""

import dataclasses
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

Real = Any
ACCESSOR = """// Code for a GPU can read a function's constants, but not a namespace's or a class's.
template <class T>
JT_INLINE const Coefficients<T>& coefficients() {
  static constexpr Coefficients<T> all{};
  return all;
}
"""
WORKING_BITS = 200
SAMPLES = 160
REWEIGHTINGS = 10
ERFC_PIVOT = 3


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    suffix: str
    precision: int
    exponent_bits: int
    erfc_end: float

    def literal(self, value: Real) -> str:
        return f"{(np.float32 if self.precision == 24 else np.float64)(float(value))!s}{self.suffix}"


FLOAT = Format("float", "f", 24, 8, 10.1)
DOUBLE = Format("double", "", 53, 11, 27.3)


@dataclasses.dataclass(frozen=True)
class Fit:
    """A polynomial P near `target`; `weight` turns its error into the relative error of the function it serves."""

    name: str
    meaning: str
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[Real, Real]
    terms: tuple[int, int]  # for float, for double; 0 where that type does not use it


def odd_series(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    """The P for which function(x) = x + x^3 P(x^2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def scaled_erfc(t: Real) -> Real:
    x = ERFC_PIVOT * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x) - 1


def fits(form: Format) -> list[Fit]:
    half_ln2, atanh_end, eighth_turn = mp.log(2) / 2 * 1.001, 0.1717**2, (mp.pi / 4 * 1.001) ** 2
    erfc_end = (form.erfc_end - ERFC_PIVOT) / (form.erfc_end + ERFC_PIVOT)
    atanh = odd_series(mp.atanh)
    # fmt: off
    return [
        Fit("exp", "exp(r) = 1 + r + r^2 P(r)", lambda r: (mp.expm1(r) - r) / r**2, lambda r: abs(r) + 0.02,
            (-half_ln2, half_ln2), (5, 11)),
        Fit("log", "2 atanh(s) = 2s + s^3 P(s^2)", lambda z: 2 * atanh(z), lambda z: z / 2, (0, atanh_end), (3, 7)),
        Fit("log_tail", "2 atanh(s) = 2s + 2s^3/3 + s^5 P(s^2)", lambda z: 2 * (atanh(z) - mp.mpf(1) / 3) / z,
            lambda z: z * z / 2, (0, atanh_end), (3, 7)),
        Fit("sin", "sin(r) = r + r^3 P(r^2)", odd_series(mp.sin), lambda z: z, (0, eighth_turn), (3, 6)),
        Fit("cos", "cos(r) = 1 + r^2 P(r^2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z, (0, eighth_turn),
            (4, 7)),
        Fit("coth", "r coth(r) = 1 + r^2 P(r^2)", lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z, lambda z: z,
            (0, half_ln2**2 / 4), (2, 5)),
        Fit("sinh", "sinh(x) = x + x^3 P(x^2)", odd_series(mp.sinh), lambda z: z, (0, 1), (3, 7)),
        Fit("atan", "atan(x) = x + x^3 P(x^2)", odd_series(mp.atan), lambda z: z, (0, 1), (8, 20)),
        Fit("asin", "asin(x) = x + x^3 P(x^2)", odd_series(mp.asin), lambda z: z, (0, 0.25), (5, 12)),
        Fit("erf", "erf(x) = x + x P(x^2)", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1, (0, 1),
            (0, 12)),
        Fit("erf_tail", "erf(1 + u) = 1 - exp(P(u))", lambda u: mp.log(mp.erfc(1 + u)), lambda u: mp.erfc(1 + u),
            (0, 5), (0, 17)),
        Fit("erfc", f"erfc(x) = exp(-x^2) (1 + P((x - {ERFC_PIVOT}) / (x + {ERFC_PIVOT}))) / (1 + 2x)", scaled_erfc,
            lambda t: 1, (-1, erfc_end), (10, 23)),
    ]
    # fmt: on


def chebyshev_nodes(low: Real, high: Real) -> list[Real]:
    return [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * SAMPLES))) / 2 for i in range(SAMPLES)]


def minimax(basis: Any, target: Any, precision: int) -> tuple[list[Real], Real]:
    """The c that keeps basis @ c - target smallest, and that error, by Lawson's reweighted least squares."""
    emphasis = np.array([mp.mpf(1)] * SAMPLES)

    def solve(columns: Any, values: Any) -> Any:
        weighted = columns.T * emphasis
        normal, right = (mp.matrix(part.tolist()) for part in (weighted @ columns, weighted @ values))
        return np.array(list(mp.lu_solve(normal, right)))

    for _ in range(REWEIGHTINGS):
        emphasis *= abs(basis @ solve(basis, target) - target)
        emphasis /= emphasis.sum()
    # Round one coefficient at a time, so that the later ones make up for it.
    coefficients = []
    for column in range(basis.shape[1]):
        coefficients.append(rounded(solve(basis[:, column:], target)[0], precision))
        target = target - basis[:, column] * coefficients[-1]
    return coefficients, abs(target).max()


def polynomial(form: Format, fit: Fit, terms: int) -> Iterator[str]:
    nodes = chebyshev_nodes(*fit.interval)
    basis = np.array([[fit.weight(x) * x**power for power in range(terms)] for x in nodes])
    coefficients, error = minimax(basis, np.array([fit.weight(x) * fit.target(x) for x in nodes]), form.precision)
    yield f"  // {fit.meaning}, to 2^{float(mp.log(error, 2)):.1f}"
    yield array(form, fit.name, coefficients)


def rational_erf(terms: int = 6) -> Iterator[str]:
    """Fits P - f Q, which is linear in the coefficients, weighted by the Q of the round before."""
    nodes = chebyshev_nodes(0, 3.92**2)
    values = np.array([mp.erf(mp.sqrt(z)) / mp.sqrt(z) for z in nodes])
    powers = np.array([[z**power for power in range(terms)] for z in nodes])
    denominator = [1] + [0] * (terms - 1)
    for _ in range(4):
        weights = 1 / (powers @ denominator)
        basis = np.hstack([powers / values[:, None], -powers[:, 1:]]) * weights[:, None]
        coefficients, error = minimax(basis, weights, FLOAT.precision)
        denominator = [1, *coefficients[terms:]]
    yield f"  // erf(x) = x P(x^2) / Q(x^2), to 2^{float(mp.log(error, 2)):.1f}"
    yield array(FLOAT, "erf_numerator", coefficients[:terms])
    yield array(FLOAT, "erf_denominator", denominator)


def rounded(value: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +value


def pieces(value: Real, widths: Iterable[int]) -> Iterator[Real]:
    """Numbers of the given widths in bits whose sum is nearest to `value`."""
    for width in widths:
        piece = rounded(value, width)
        value -= piece
        yield piece


def array(form: Format, name: str, values: Iterable[Real]) -> str:
    literals = list(map(form.literal, values))
    text = f"{form.name} {name}[{len(literals)}] = {{{', '.join(literals)}}};"
    return textwrap.fill(text, 120, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False)


def reduction_constants(form: Format) -> Iterator[str]:
    if form is FLOAT:
        yield "  // pi/2 in pieces whose products with an integer below 128 are exact."
        yield array(FLOAT, "quarter_turn", pieces(mp.pi / 2, (17, 17, 24)))
        yield "  // 1/(2 pi) in pieces whose products with a float are exact."
        yield array(DOUBLE, "turns", pieces(1 / (2 * mp.pi), (28, 28, 28, 28, 28, 53)))
        return
    yield "  // Row i, of four numbers, sums to 2^(32 i) / (2 pi) less the nearest integer."
    with mp.workprec(1400):
        scaled = [2 ** (32 * row) / (2 * mp.pi) for row in range(31)]
        yield array(DOUBLE, "turns", [piece for x in scaled for piece in pieces(x - mp.nint(x), [53] * 4)])


def constants(form: Format) -> Iterator[str]:
    yield f"template <>\nstruct Coefficients<{form.name}> {{"
    yield "  // The first piece's product with any exponent is exact."
    yield array(form, "ln2", pieces(mp.log(2), (form.precision - form.exponent_bits - 1, form.precision)))
    yield array(form, "half_pi", pieces(mp.pi / 2, [form.precision] * (2 if form is FLOAT else 3)))
    yield from reduction_constants(form)
    for fit in fits(form):
        if terms := fit.terms[form is DOUBLE]:
            yield from polynomial(form, fit, terms)
    if form is FLOAT:
        yield from rational_erf()
    yield "};\n"


def main() -> None:
    mp.mp.prec = WORKING_BITS
    print("// Constants and minimax polynomials (lowest power first), written by jaxtrans's tools/fit_polynomials.py.")
    print("#ifndef JAXTRANS_COEFFICIENTS_H\n#define JAXTRANS_COEFFICIENTS_H\n")
    print('#include "jaxtrans/compiler.h"\n')
    print("namespace jt::detail {\n\ntemplate <class T>\nstruct Coefficients;\n")
    print(*constants(FLOAT), *constants(DOUBLE), sep="\n")
    print(ACCESSOR)
    print("}  // namespace jt::detail\n\n#endif  // JAXTRANS_COEFFICIENTS_H")


if __name__ == "__main__":
    main()
