"""Writes jaxtrans/decompositions/coefficients.py: rational approximations, fitted to mpmath's values.

python tools/fit_coefficients.py > jaxtrans/decompositions/coefficients.py && ruff format jaxtrans
"""

import itertools
from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 60
TOLERANCES = {"float32": 4e-8, "float64": 1e-16}
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


def erf_inv_over_x(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def scaled_bessel(order):
    def function(v):
        x = 1 / (0.125 - v)
        return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)

    return function


def both(low, high):
    return dict.fromkeys(TOLERANCES, (low, high))


# name: (what is approximated, the function, its interval for each dtype)
FITS = {
    "ERF": (
        "erf(x) / x, in x**2",
        lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s),
        {"float32": (0, 3.84**2), "float64": (0, 1)},
    ),
    "ERFC": (
        "erfc(x) * exp(x**2), in x",
        lambda x: mp.erfc(x) * mp.exp(x * x),
        {"float32": (0, 10.5), "float64": (0, 27.5)},
    ),
    "ERF_INV_CENTRE": ("erf_inv(x) / x, in w = -log(1 - x**2)", erf_inv_over_x, {"float64": (0, 4)}),
    "ERF_INV_TAIL": ("erf_inv(x) / x, in sqrt(w) - 2", lambda r: erf_inv_over_x((r + 2) ** 2), {"float64": (0, 4.1)}),
    "I0_NEAR": ("I0(x), in x**2", lambda s: mp.besseli(0, mp.sqrt(s)), both(0, 64)),
    "I1_NEAR": ("I1(x) / x, in x**2", lambda s: mp.besseli(1, mp.sqrt(s)) / mp.sqrt(s), both(0, 64)),
    "I0_FAR": ("I0(x) * exp(-x) * sqrt(x), in 1/8 - 1/x", scaled_bessel(0), both(0, 0.125)),
    "I1_FAR": ("I1(x) * exp(-x) * sqrt(x), in 1/8 - 1/x", scaled_bessel(1), both(0, 0.125)),
    "LGAMMA": ("lgamma(x) / ((x - 1) * (x - 2)), in x", lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)), both(0.5, 8)),
    "DIGAMMA": ("digamma(x) / (x - its root), in x", lambda x: mp.digamma(x) / (x - DIGAMMA_ROOT), both(0.5, 8)),
}


def nodes(low, high, count):
    """Chebyshev's nodes, crowded toward the low end, where these functions bend most."""
    spread = [(1 - mp.cos(mp.pi * (k + 0.5) / count)) / 2 for k in range(count)]
    return [low + (high - low) * t * (1 + t) / 2 for t in spread]


def fit(function: Callable, low: float, high: float, tolerance: float) -> tuple[list, list]:
    """The shortest numerator and denominator, highest power first, that keep the relative error within `tolerance`."""
    checks = [(x, function(x)) for x in nodes(low, high, 200)]
    for unknowns in itertools.count(3):
        top, bottom = (unknowns + 1) // 2, unknowns // 2
        samples = [(x, function(x)) for x in nodes(low, high, 3 * unknowns)]
        denominator = [1]
        # Least squares on the linearized error, reweighted by the last denominator (Sanathanan and Koerner).
        for _ in range(4):
            rows, values = [], []
            for x, y in samples:
                weight = 1 / (y * mp.polyval(denominator, x))
                powers = [x**k for k in reversed(range(top))] + [-y * x**k for k in range(bottom, 0, -1)]
                rows.append([weight * power for power in powers])
                values.append(weight * y)
            solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(values))[0])
            numerator, denominator = solution[:top], [*solution[top:], 1]
        if all(abs(mp.polyval(numerator, x) / mp.polyval(denominator, x) / y - 1) < tolerance for x, y in checks):
            return numerator, denominator


def main() -> None:
    print('"""Rational approximations by dtype: numerator and denominator, highest power first.\n')
    print('Made by tools/fit_coefficients.py.\n"""\n')
    print("Rational = dict[str, tuple[list[float], list[float]]]\n")
    print(f"DIGAMMA_ROOT = {float(DIGAMMA_ROOT)!r}")
    for name, (meaning, function, intervals) in FITS.items():
        print(f"\n# {meaning}\n{name}: Rational = {{")
        for dtype, (low, high) in intervals.items():
            digits = 9 if dtype == "float32" else 17
            parts = fit(function, low, high, TOLERANCES[dtype])
            print(f"    {dtype!r}: {tuple([float(mp.nstr(mp.mpf(c), digits)) for c in part] for part in parts)},")
        print("}")


if __name__ == "__main__":
    main()
