"""Rules for random numbers. JAX's own definitions are traced down to the hash, so the bits are the same."""

from typing import Any

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.elementwise import key_data
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step
from jaxtrans.frontend.settings import has_default_random_bits
from jaxtrans.frontend.values import shape_of
from jaxtrans.ir import Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import U32


def _public_call(step: Step) -> a.Library | None:
    """The function of `jax.random` that does the same, for one key."""
    result, params = step.type, step.eqn.params
    if any(value.shape for value in step.inputs) or params.get("num_streams", 1) != 1:
        return None
    if not has_default_random_bits():
        return None
    count = result.shape[0] if len(result.shape) == 1 else result.shape
    calls = {
        "random_seed": a.Library("jax.random.key", (("impl", result.dtype.name),)),
        "random_split": a.Library("jax.random.split", () if count == 2 else (("num", count),)),
        "random_fold_in": a.Library("jax.random.fold_in"),
        "random_bits": a.Library("jax.random.bits", (("shape", result.shape), ("dtype", result.dtype))),
    }
    call = calls.get(step.eqn.primitive.name)
    return call if call and step.translator.wants(call.path) else None


def _on_keys(step: Step, impl: Any = None, shape: Any = (), bit_width: int = 0, num_streams: int = 1) -> Results:
    if call := _public_call(step):
        return step.emit("library", call)
    impl = impl or version.key_implementation(step.eqn.invars[0].aval.dtype)
    data = [key_data(step, value) if value.dtype.kind == "key" else value for value in step.inputs]
    function = version.on_key_data(step.eqn.primitive.name, impl, step.eqn.params)
    results = step.expand(function, data)
    return step.emit("wrap_key", inputs=results) if step.type.dtype.kind == "key" else results


def _flat_positions(step: Step, shape: Any) -> Results:
    """The high and low words of each element's position."""
    b, size = step.builder, step.type.size
    if isinstance(size, int) and size >= 2**32:
        raise CannotTranslateError("drawing 2**32 or more random numbers at once")
    low: Value = b.op("iota", [], Type((size,), U32))
    return b.full(step.type, 0), b.reshape(low, step.type.shape)


def _bit_generator(step: Step, shape: Any, dtype: Any, algorithm: Any) -> Results:
    return step.emit("rng_bit_generator", a.RandomBlock(shape_of(shape), step.types[1].dtype.name, algorithm.name))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("random_seed", "random_split", "random_fold_in", "random_bits", "raw_bits"), _on_keys),
    "random_wrap": lambda step, impl: step.emit("wrap_key"),
    "random_unwrap": lambda step: step.emit("key_data"),
    "iota_2x32_shape": _flat_positions,
    "rng_bit_generator": _bit_generator,
}
