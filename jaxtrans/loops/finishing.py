"""Lets a kernel add a bias and clamp its sums while they are in registers. Tiles take care of any other epilogue.

y = packed_dot(x, w, packed); z = max(y + b, 0)      ->      z = packed_dot(x, w, packed, b), at least 0
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.ir import Constant, Op, Region, Value
from jaxtrans.ir.kernels import Finish, Finishing


def with_finishes(region: Region) -> Region:
    uses = Counter([*(x for op in region.ops for x in op.uses), *region.results])
    ops: dict[Op[Any], None] = {}
    kernels: dict[Value, Op[Any]] = {}
    for original in region.ops:
        op = replace(original, regions=tuple(map(with_finishes, original.regions)))
        for sums, other in (op.inputs, op.inputs[::-1]) if op.name in ("add", "max", "min") else ():
            if sums in kernels and uses[sums] == 1 and (joined := _joined(kernels[sums], op, other)):
                del ops[kernels[sums]]
                op = joined
                break
        ops[op] = None
        if isinstance(op.attrs, Finishing):
            kernels[op.output] = op
    return replace(region, ops=tuple(ops))


def _joined(kernel: Op[Any], op: Op[Any], other: Value) -> Op[Any] | None:
    """The kernel with `op` as the next step of its finish, if that can be one."""
    finish, inputs, shape = kernel.attrs.finish, kernel.inputs, kernel.output.shape
    # A zero's sign would matter only as an upper bound, or as a negative lower one.
    bound = float(other.array) if isinstance(other, Constant) and not other.shape else np.nan
    if op.output.shape != shape:
        return None
    if op.name == "add" and finish == Finish() and other.shape[-1:] == shape[-1:] and other.type.size == shape[-1]:
        finish, inputs = Finish(has_bias=True), (*inputs, other)
    elif (
        op.name == "max"
        and finish == Finish(finish.has_bias)
        and (bound or not np.signbit(bound))
        and np.isfinite(bound)
    ):
        finish = finish._replace(low=bound)
    elif op.name == "min" and finish.high == np.inf and bound and np.isfinite(bound):
        finish = finish._replace(high=bound)
    else:
        return None
    return replace(kernel, inputs=inputs, outputs=op.outputs, attrs=replace(kernel.attrs, finish=finish))
