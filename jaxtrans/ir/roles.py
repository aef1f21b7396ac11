"""Words for the values that the user did not name."""

import re
from typing import Any

from jaxtrans.ir.nodes import Constant, Op
from jaxtrans.ir.ops import MPI_OPS

_ROLES = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "not", "is_finite"), "mask"),
    **dict.fromkeys(("mul", "dot", "reduce_prod"), "product"),
    **dict.fromkeys(("add", "reduce_sum"), "total"),
    **dict.fromkeys(("max", "reduce_max"), "largest"),
    **dict.fromkeys(("min", "reduce_min"), "smallest"),
    **dict.fromkeys(("pow", "integer_pow"), "power"),
    **dict.fromkeys(("slice", "dynamic_slice"), "part"),
    **dict.fromkeys(("take", "gather"), "picked"),
    **dict.fromkeys(("put", "scatter", "update_slice"), "updated"),
    **dict.fromkeys(("for", "while", "scan", "repeat"), "carry"),
    **dict.fromkeys(("parallel_for", "shard_map"), "shards"),
    **dict.fromkeys(MPI_OPS, "received"),
    **dict.fromkeys(("all_reduce", "mpi_allreduce", "mpi_reduce", "mpi_reduce_scatter", "mpi_scan"), "combined"),
    **dict.fromkeys(("where", "cond"), "chosen"),
    **dict.fromkeys(("concatenate", "stack"), "joined"),
    **dict.fromkeys(("sqrt", "cbrt"), "root"),
    **dict.fromkeys(("argmax", "argmin"), "position"),
    **dict.fromkeys(("and", "or", "xor", "bitcast", "threefry2x32"), "bits"),
    **dict.fromkeys(("shift_left", "shift_right_logical", "shift_right_arithmetic"), "shifted"),
    **dict.fromkeys(("round", "round_even", "floor", "ceil"), "rounded"),
    **dict.fromkeys(("reduce_and", "reduce_or"), "flag"),
    "sub": "difference",
    "div": "ratio",
    "rem": "remainder",
    "neg": "negated",
    "abs": "magnitude",
    "square": "squared",
    "exp": "exponential",
    "log": "logarithm",
    "sin": "sine",
    "cos": "cosine",
    "clamp": "clamped",
    "convert": "converted",
    "reshape": "reshaped",
    "transpose": "transposed",
    "rev": "flipped",
    "broadcast": "filled",
    "pad": "padded",
    "iota": "indices",
    "empty": "rows",
    "sort": "ordered",
    "dimension": "size",
    "wrap_key": "key",
    "eye": "identity",
    "stop_gradient": "fixed",
    "logistic": "sigmoid",
    "rsqrt": "inverse_root",
    "tanh": "activation",
}


_AFTER_OPERAND = {
    **{name: f"{name}_{{}}" for name in "sin cos tan exp log sqrt rsqrt tanh abs sign".split()},
    **{f"reduce_{name}": f"{name}_{{}}" for name in ("sum", "max", "min")},
    "neg": "minus_{}",
    "logistic": "sigmoid_{}",
    "square": "{}_squared",
    "transpose": "{}_transposed",
}
_POWERS = {2: "{}_squared", 3: "{}_cubed", -1: "inverse_{}"}
_LIBRARY_ROLES = {"split": "keys", "fold_in": "key", "solve": "solution", "inv": "inverse", "argsort": "order"}


def role_name(op: Op[Any]) -> str:
    """A neutral name for what `op` computes, for a value that the user did not name."""
    if op.name in ("and", "or", "xor") and op.output.dtype.kind == "bool":
        return "mask"
    if op.name == "mul" and isinstance(op.inputs[0], Constant) and not op.inputs[0].array.any():
        return "zero"
    if op.name == "call":
        return re.split(r"[./]", op.attrs.function)[0].strip("_") + "_out"
    if op.name == "library":
        function: str = op.attrs.path.rpartition(".")[2]
        return _LIBRARY_ROLES.get(function, function)
    return _ROLES.get(op.name, f"{op.name}_out")


def name_after_operand(op: Op[Any], operand: str) -> str | None:
    """Such as `sin_theta`, for an op whose only variable operand has this name. Only a cotangent's starts with `d_`."""
    pattern = _POWERS.get(op.attrs.exponent) if op.name == "integer_pow" else _AFTER_OPERAND.get(op.name)
    name = pattern and pattern.format(operand)
    return name if name and not name.startswith("d_") else None
