"""Rules for reductions, windows, sorting and products."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step
from jaxtrans.frontend.rules.shapes import iota_along
from jaxtrans.frontend.values import dim_of, ints_of, shape_of
from jaxtrans.ir import Type, dtype_of
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import F32, I32

_EXACT_ALGORITHMS = ("DEFAULT", "F32_F32_F32", "F64_F64_F64")


def _reduction(name: str) -> Rule:
    return lambda step, axes: step.emit(name, a.Axes(tuple(sorted(ints_of(axes)))))


def _position(name: str) -> Rule:
    return lambda step, axes, index_dtype: step.emit(name, a.Axis(int(axes[0])))


def _cumulative(name: str) -> Rule:
    return lambda step, axis, reverse: step.emit(name, a.Cumulative(int(axis), bool(reverse)))


def _reduce(step: Step, computation: Any, jaxpr: Any, dimensions: Sequence[int]) -> Results:
    return step.emit("reduce", a.Axes(tuple(sorted(ints_of(dimensions)))), regions=[step.translator.region(jaxpr)])


def _window(
    window_dimensions: Any, window_strides: Any, padding: Any, base_dilation: Any = None, window_dilation: Any = None
) -> a.Window:
    ones = (1,) * len(window_dimensions)
    edges = tuple((dim_of(low), dim_of(high)) for low, high in padding)
    dilations = ints_of(base_dilation or ones), ints_of(window_dilation or ones)
    return a.Window(shape_of(window_dimensions), ints_of(window_strides), edges, *dilations)


def _window_reduction(name: str) -> Rule:
    def rule(
        step: Step,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any = None,
        window_dilation: Any = None,
        select_prim: Any = None,
        jaxpr: Any = None,
        consts: Sequence[Any] = (),
    ) -> Results:
        window = _window(window_dimensions, window_strides, padding, base_dilation, window_dilation)
        if select_prim is not None:
            if select_prim.name not in ("ge", "le"):
                raise CannotTranslateError(f"{name} that selects by {select_prim.name}")
            return step.emit(name, a.WindowChoice(window, largest=select_prim.name == "ge"))
        regions = [] if jaxpr is None else [step.translator.region(version.closed(jaxpr, consts))]
        return step.emit(name, window, regions=regions)

    return rule


def _sort(step: Step, dimension: int, is_stable: bool, num_keys: int) -> Results:
    if any(x.dtype.kind == "key" for x in step.inputs):
        raise CannotTranslateError("sorting PRNG keys; sort indices and take the keys by them")
    return step.emit("sort", a.Sort(int(dimension), int(num_keys), bool(is_stable)))


def _top_k(step: Step, k: Any, axis: int = -1, is_stable: bool = True) -> Results:
    return step.emit("top_k", a.TopK(dim_of(k), axis % len(step.type.shape)))


def _approx_top_k(
    step: Step,
    k: Any,
    reduction_dimension: int,
    recall_target: float,
    is_max_k: bool,
    reduction_input_size_override: int,
    aggregate_to_topk: bool,
) -> Results:
    """On a CPU it is exact."""
    b, (x,) = step.builder, step.inputs
    axis = reduction_dimension % len(x.shape)
    count = step.type.shape[axis]
    if is_max_k:
        return step.emit("top_k", a.TopK(count, axis))
    positions = b.broadcast(iota_along(b, x.shape, axis, I32), x.shape)
    ordered = b.emit("sort", [x, positions], [x.type, positions.type], a.Sort(axis, 1, True))
    return [b.slice_axis(each, axis, 0, count) for each in ordered]


def _precision(step: Step, precision: Any) -> tuple[str, str] | str | None:
    if isinstance(precision, lax.DotAlgorithmPreset):
        if step.translator.traces_jax or precision.name in _EXACT_ALGORITHMS:
            return precision.name if step.translator.traces_jax else None
    elif precision is None or isinstance(precision[0], lax.Precision):
        return (precision[0].name, precision[1].name) if precision and step.translator.traces_jax else None
    raise CannotTranslateError(f"a product by the algorithm {precision}")


def _if_highest(precision: Any) -> tuple[str, str] | None:
    """Every target is told of that, since it rules out a method that rounds more."""
    return ("HIGHEST", "HIGHEST") if isinstance(precision, tuple) and lax.Precision.HIGHEST in precision else None


def _product(step: Step, name: str, attrs: object) -> Results:
    """It is computed in the result's dtype, unless that would round the operands."""
    b, (lhs, rhs), result = step.builder, step.inputs, step.type.dtype
    if step.translator.traces_jax and lhs.dtype is rhs.dtype:
        return step.emit(name, attrs)
    is_rounded = lhs.dtype is rhs.dtype is not result and lhs.dtype.is_inexact
    is_rounded &= not (result.is_inexact and result.bits > lhs.dtype.bits and lhs.dtype.kind in ("float", result.kind))
    dtype = (F32 if lhs.dtype.is_narrow_float else lhs.dtype) if is_rounded else result
    product = b.op(name, [b.convert(x, dtype) for x in step.inputs], Type(step.type.shape, dtype), attrs)
    if dtype.kind == "complex" != result.kind:
        product = b.op("real", [product], Type(product.shape, dtype_of(f"float{dtype.bits // 2}")))
    return b.convert(product, result)


def _dot(step: Step, dimension_numbers: Any, precision: Any = None, preferred_element_type: Any = None) -> Results:
    contracting, batch = dimension_numbers
    attrs = a.Dot(
        ints_of(contracting[0]),
        ints_of(contracting[1]),
        ints_of(batch[0]),
        ints_of(batch[1]),
        _precision(step, precision),
    )
    return _product(step, "dot", attrs)


def _conv(
    step: Step,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Results:
    attrs = a.Conv(
        strides=ints_of(window_strides),
        padding=tuple((dim_of(low), dim_of(high)) for low, high in padding),
        lhs_dilation=ints_of(lhs_dilation),
        rhs_dilation=ints_of(rhs_dilation),
        lhs_spec=ints_of(dimension_numbers.lhs_spec),
        rhs_spec=ints_of(dimension_numbers.rhs_spec),
        out_spec=ints_of(dimension_numbers.out_spec),
        feature_groups=int(feature_group_count),
        batch_groups=int(batch_group_count),
        precision=_precision(step, precision) or _if_highest(precision),
    )
    if any(0 in x.shape for x in step.inputs):
        return step.builder.full(Type(step.type.shape, step.type.dtype), 0)
    return _product(step, "conv", attrs)


RULES: dict[str, Rule] = {
    **{f"reduce_{name}": _reduction(f"reduce_{name}") for name in ("sum", "prod", "max", "min", "and", "or", "xor")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    **{name: _cumulative(name) for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")},
    **{f"reduce_window_{name}": _window_reduction(f"window_{name}") for name in ("sum", "max", "min")},
    **{name: _window_reduction(name) for name in ("reduce_window", "select_and_scatter_add", "select_and_gather_add")},
    "reduce": _reduce,
    "sort": _sort,
    "top_k": _top_k,
    "approx_top_k": _approx_top_k,
    "dot_general": _dot,
    "conv_general_dilated": _conv,
}
