"""Takes arrays apart into scalars where most of their elements are known to be zero, so that those cost nothing.

    t = seeds * cos(x)[:, None]     # f64[17, 30]         for stage in lanes:
    y = pad(t[0]) + pad(t[1])                       ->        y0 = cos(x[stage]); y1 = ...

One long axis, such as that of a vmap over stages, stays a loop and runs in vector lanes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import OPS, Constant, Module, Op, Region
from jaxtrans.ir.dims import fixed
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.target import Target
from jaxtrans.loops.zeros.emission import Emitter
from jaxtrans.loops.zeros.terms import TooManyTermsError
from jaxtrans.loops.zeros.tracking import Tracker
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.inline import inline_calls

_FEWEST_PADS = 5
# A part that is padded to this many times its size, or more, is mostly zeros.
_THIN_PAD = 4
_LANE_COUNTS_TRIED = 2


def without_known_zeros(module: Module, target: Target) -> Module:
    """The cheapest of `module` and its forms in scalars."""
    ops, drop_zeros = list(module.walk()), target.drop_zeros
    if not all(x.type.is_static for op in ops for x in op.inputs + op.outputs) or not _may_gain(ops, drop_zeros):
        return module
    flat = inline_calls(module, lambda function: len(ops) < current_machine().most_terms)
    best, least_share = module, 1.0
    for lanes in (*_likely_lane_counts(flat.main.body), None):
        try:
            tracker = Tracker(flat.main.body, lanes, drop_zeros)
            emitter = Emitter(tracker, target.bit_masks)
        except TooManyTermsError:
            continue
        if (share := emitter.cost / max(tracker.dense_cost, 1)) < least_share:
            best, least_share = remove_dead_code(replace(flat, main=replace(flat.main, body=emitter.region))), share
    return best


def _may_gain(ops: Sequence[Op[Any]], drop_zeros: bool) -> bool:
    if any(op.name == "unsigned_zeros" for op in ops) or len(list(filter(_is_thin_pad, ops))) >= _FEWEST_PADS:
        return True
    has_known_arrays = any(
        op.name == "iota" or any(isinstance(x, Constant) and x.shape for x in op.inputs) for op in ops
    )
    return drop_zeros and has_known_arrays


def _is_thin_pad(op: Op[Any]) -> bool:
    """As the gradient of `z[i]` is."""
    return op.name == "pad" and _THIN_PAD * fixed(op.inputs[0].type.size) <= fixed(op.output.type.size)


def _likely_lane_counts(region: Region) -> list[int]:
    """The most common lengths of the vectors that it computes, and of the axes that it reshapes to."""
    vectors = [op.outputs[0] for op in region.ops if OPS[op.name].elementwise and len(op.outputs[0].shape) == 1]
    lengths = Counter(vector.shape[0] for vector in vectors)
    lengths += Counter(size for op in region.ops if op.name == "reshape" for size in op.output.shape)
    long = [fixed(size) for size, _ in lengths.most_common() if fixed(size) > current_machine().short_loop]
    return long[:_LANE_COUNTS_TRIED]
