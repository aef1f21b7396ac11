"""Turns a `Product` into the value that replaces an op, without making a right result wrong.

A few forms are accurate for every input, and simply take the op's place:

    weight * sigmoid(x)      weight * exp(x - peak) / total      softplus(x)      peak + log(total)

Any other is computed with a bound on its error, beside the original. It is used for those elements only where the bound
shows the original to be wrong.
"""

import math

import ml_dtypes

from jaxtrans.ir import Value
from jaxtrans.passes.stabilize.peaks import has_its_peak_taken_out
from jaxtrans.passes.stabilize.products import MODERATE_SPREAD, Base, Product
from jaxtrans.passes.stabilize.scaling import ROUNDINGS, Estimate, Scaled, Scaling

# A softmax is multiplied by no more than exp of this, unless it is computed with twice the range.
_SMALL_SPREAD = 12
# A finite original that is this many error bounds from an estimate is replaced, however few digits that has.
_FAR_OFF = 16


def proved_value(scaling: Scaling, product: Product) -> Value | None:
    """The number that it stands for, if that has a form which is accurate for every input."""
    if value := _proved_term(scaling, product):
        return value
    # Terms that are no larger than their weights cancel no more than they did in the original.
    terms = product.multiplied_out()
    if len(terms) == 1 or not all(term.traits.has_ceiling for term in terms):
        return None
    values = [value for term in terms if (value := _proved_term(scaling, term))]
    return scaling.chain("add", values) if len(values) == len(terms) else None


def _proved_term(scaling: Scaling, product: Product) -> Value | None:
    """A product without sums that cancel, as sigmoids if those are all its exponentials, or else with one `exp`."""
    sigmoids, rest = _sigmoids(scaling, product)
    if rest.scaled:
        sigmoids, rest = [], product
    if not _has_proved_mantissa(rest) or not _has_proved_scale(rest):
        return None
    whole = scaling.scaled(rest)
    if not rest.scaled:
        # One by one, since a large weight may outweigh a power that underflows.
        factors = [scaling.do("logistic", x) for x, power in sigmoids for _ in range(power)]
        return scaling.chain("mul", [whole.mantissa, *factors])
    is_one_exponential = [abs(power) for power in rest.scaled.values()] == [1] and rest.spread == 0
    is_softmax = not rest.weights and rest.spread <= _SMALL_SPREAD and has_its_peak_taken_out(scaling.b, whole.scale)
    if is_one_exponential or is_softmax:
        return _with_whole_exponential(scaling, whole)
    return _in_halves(scaling, rest, whole.scale)


def _with_whole_exponential(scaling: Scaling, x: Scaled) -> Value:
    grown, quotient = scaling.do("exp", x.scale), scaling.b.match(x.mantissa, "div")
    if quotient and scaling.b.is_all(quotient.inputs[0], 1):
        return scaling.do("div", grown, quotient.inputs[1])
    return scaling.do("mul", x.mantissa, grown)


def _in_halves(scaling: Scaling, product: Product, scale: Value) -> Value:
    """With `exp(scale / 2)` twice, since the mantissa may make up for an exponential that is out of range."""
    half = scaling.do("exp", scaling.do("div", scale, 2))
    weight = Product.of((Base(base.mantissa), power) for base, power in product.weights.items())
    moderate = Product.of([entry for entry in product.powers.items() if not entry[0].is_weight], product.number)
    first_half = scaling.do("mul", scaling.scaled(moderate).mantissa, half)
    return scaling.chain("mul", [scaling.scaled(weight).mantissa, first_half, half])


def _has_proved_mantissa(product: Product) -> bool:
    """Two weights may overflow or underflow together where the program, which kept them apart, does not."""
    has_errors = any(base.error for base in product.powers)
    return not has_errors and sum(map(abs, product.weights.values())) <= 1 and product.spread <= MODERATE_SPREAD


def _has_proved_scale(product: Product) -> bool:
    """Whether it is rounded once at most, which is harmless if nothing is subtracted afterwards."""
    powers = [abs(power) for power in product.scaled.values()]
    return len(powers) <= 1 or (len(powers) == 2 and all(power.bit_count() == 1 for power in powers))


def proved_logarithm(scaling: Scaling, product: Product) -> Value | None:
    """Its logarithm, if that has a form which is accurate for every input."""
    if len(product.powers) == 1 and product.number == 1:
        ((base, power),) = product.powers.items()
        if base.logarithm:
            return scaling.do("mul", power, base.logarithm)
    sigmoids, rest = _sigmoids(scaling, product)
    totals = [(base, power) for base, power in rest.powers.items() if base.logit]
    softpluses = [(scaling.do("neg", x), -power) for x, power in sigmoids]
    softpluses += [(base.logit, power) for base, power in totals if base.logit]
    rest /= Product.of(totals)
    if not _has_proved_mantissa(rest) or not _has_proved_scale(rest) or len(softpluses) + len(rest.scaled) > 2:
        return None
    terms = [scaling.do("mul", power, _softplus(scaling, x)) for x, power in softpluses]
    if rest.scaled:
        terms.append(scaling.scaled(rest).scale)
    # Apart, since a weight times a moderate number may leave the range.
    sign = math.copysign(1, rest.number)
    weight = Product.of(rest.weights.items(), sign)
    for factor in (rest / weight, weight):
        if not scaling.b.is_all(mantissa := scaling.scaled(factor).mantissa, 1):
            terms.append(scaling.do("log", mantissa))
    return scaling.chain("add", terms or [0])


def _softplus(scaling: Scaling, x: Value) -> Value:
    return scaling.do("add", scaling.ramp(x), scaling.do("log1p", scaling.do("exp", scaling.minus_abs(x))))


def _sigmoids(scaling: Scaling, product: Product) -> tuple[list[tuple[Value, int]], Product]:
    """The arguments and powers of the sigmoids in a product, and the rest of it."""
    found = []
    for total, power in product.powers.items():
        if total.logit and power < 0:
            exponential = Base(None, total.logit)
            shares = min(max(product.powers.get(exponential, 0), 0), -power)
            found += [(total.logit, shares), (scaling.do("neg", total.logit), -power - shares)]
            product /= Product.of([(total, power), (exponential, shares)])
    return [(x, power) for x, power in found if power], product


def estimated_value(scaling: Scaling, product: Product) -> Estimate:
    """The number that it stands for."""
    return scaling.estimate(scaling.scaled(product))


def estimated_logarithm(scaling: Scaling, product: Product) -> Estimate:
    """Its logarithm."""
    do, whole = scaling.do, scaling.scaled(product)
    errors = [do("mul", ROUNDINGS * scaling.epsilon, do("add", 1, do("abs", whole.scale)))]
    if whole.scale_error:
        errors.append(whole.scale_error)
    if whole.error:
        errors.append(do("div", whole.error, do("max", do("sub", do("abs", whole.mantissa), whole.error), 0)))
    return Estimate(do("add", whole.scale, do("log", whole.mantissa)), scaling.chain("add", errors))


def where_lost(scaling: Scaling, original: Value, estimate: Estimate) -> Value:
    """`original`, except where the estimate rules it out. NaN or inf gives way only to half of the digits or so."""
    do, (value, error), size = scaling.do, estimate, scaling.do("abs", estimate.value)
    # What cancels to about zero has no digits, but is right if the error is small next to 1.
    is_accurate = do("lt", error, do("mul", 2 * math.sqrt(scaling.epsilon), do("max", size, 1 / 8)))
    own_error = do("mul", ROUNDINGS * float(ml_dtypes.finfo(original.dtype.numpy).eps), size)
    distance = do("abs", do("sub", original, value))
    is_possible = do("le", distance, do("mul", 2, do("add", error, own_error)))
    is_far_off = do("and", do("is_finite", distance), do("gt", distance, do("mul", _FAR_OFF, error)))
    is_lost = do("and", do("or", is_accurate, is_far_off), do("not", is_possible))
    for array, name in ((value, "stable"), (error, "error"), (is_lost, "is_lost")):
        if scaling.b.producer(array):
            array.name = name
    return do("where", is_lost, value, original)
