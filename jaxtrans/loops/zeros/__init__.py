"""Takes arrays apart into scalars where most of their elements are known to be zero, so that those cost nothing.

    t = seeds * cos(x)[:, None]     # f64[17, 30]         for stage in lanes:
    y = pad(t[0]) + pad(t[1])                       ->        y0 = cos(x[stage]); y1 = ...

One long axis, such as that of a vmap over stages, stays a loop and runs in vector lanes.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from jaxtrans.ir import OPS, Constant, Module, Op
from jaxtrans.loops import machine
from jaxtrans.loops.zeros.emission import Emitter
from jaxtrans.loops.zeros.terms import TooManyTermsError
from jaxtrans.loops.zeros.tracking import Tracker
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.inline import inline_calls

_FEWEST_PADS = 5


def without_known_zeros(module: Module, drop_zeros: bool) -> Module:
    """The cheapest of `module` and its forms in scalars. A product with zero is dropped where the user allows it."""
    ops = list(module.walk())
    has_seeds = any(op.name == "iota" or any(isinstance(x, Constant) and x.shape for x in op.inputs) for op in ops)
    may_drop = (drop_zeros and has_seeds) or any(op.span and op.span.is_sparse for op in ops)
    is_static = all(x.type.is_static for op in ops for x in op.inputs + op.outputs)
    if not is_static or not (may_drop or sum(map(_is_thin_pad, ops)) >= _FEWEST_PADS):
        return module
    flat = inline_calls(module, lambda function: len(ops) < machine.MOST_TERMS)
    lengths = Counter(
        op.output.shape[0] for op in flat.main.body.ops if OPS[op.name].elementwise and len(op.output.shape) == 1
    )
    lengths += Counter(size for op in flat.main.body.ops if op.name == "reshape" for size in op.output.shape)
    candidates = [int(str(size)) for size, _ in lengths.most_common() if size not in range(machine.SHORT_LOOP + 1)]
    best, least = module, 1.0
    for lanes in (*candidates[:2], None):
        try:
            tracker = Tracker(flat.main.body, lanes, drop_zeros)
            emitter = Emitter(tracker)
        except TooManyTermsError:
            continue
        if (share := emitter.cost / max(tracker.dense_cost, 1)) < least:
            best, least = remove_dead_code(replace(flat, main=replace(flat.main, body=emitter.region))), share
    return best


def _is_thin_pad(op: Op[Any]) -> bool:
    """As the gradient of `z[i]` is."""
    return op.name == "pad" and machine.VECTOR_LANES * op.inputs[0].type.size // 2 in range(
        int(str(op.output.type.size)) + 1
    )
