"""Splits an axis that several ops share, and computes them all tile by tile, so that their results stay in the cache.

    h = tanh(x @ w)        # f32[8192, 512]            for tile on threads:
    y = (h @ v).max(1)                           ->        h = tanh(x[tile] @ w)        # f32[64, 512]
                                                           y[tile] = (h @ v).max(1)

The same step puts the batch of a vmapped loop outside it, gives a stencil's stages a halo, and gives each part of a
scatter a sum of its own. `axes` tells where an op can be cut, `groups` finds what can share a loop, `costs` estimates a
group's gain for each size, and `emission` makes the `tiles` op. A tile's own ops are then tiled in turn.
"""

import itertools
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Module, Op, Region, dims
from jaxtrans.ir.dims import typical
from jaxtrans.loops.target import Target, Tiling
from jaxtrans.loops.tiles.blanks import without_blanks
from jaxtrans.loops.tiles.costs import Model, is_large
from jaxtrans.loops.tiles.emission import tiled
from jaxtrans.loops.tiles.groups import Graph, Group
from jaxtrans.loops.tiles.schedule import TiledLoop

_DEEPEST_NEST = 2
_LARGE_ARRAY_BYTES, _LARGEST_ASSUMED_SIZE = 1 << 24, 1 << 20


def _size_worth_tiling(module: Module) -> int:
    """What a symbolic size is taken to be: so large that tiles matter. A smaller one gets fewer tiles, or one."""
    sizes = {y.type.size * y.dtype.numpy.itemsize for op in module.walk() for y in op.outputs if not y.type.is_static}
    assumed = dims.TYPICAL_SIZE
    while sizes and assumed < _LARGEST_ASSUMED_SIZE:
        with dims.assuming(assumed):
            if max(map(typical, sizes)) >= _LARGE_ARRAY_BYTES:
                break
        assumed *= 2
    return assumed


class Scheduler:
    """Serves one module."""

    def __init__(self, target: Target, in_place: Container[Op[Any]] = ()) -> None:
        """The ops `in_place` stay out of tiles: each changes a few elements of an array, and tiles would write all."""
        self._target, self._in_place = target, in_place
        self._seed_numbers = itertools.count()
        self.schedule: list[TiledLoop] = []

    def in_tiles(self, module: Module) -> Module:
        """`module` with `tiles` ops, as the target's schedule says, or wherever the cost model expects a gain."""
        with dims.assuming(_size_worth_tiling(module)):
            return without_blanks(module.with_bodies(lambda body: self._region(body, self._target)))

    def _region(self, region: Region, target: Target, depth: int = 0) -> Region:
        """`depth` counts the loops over tiles around it."""
        if depth == _DEEPEST_NEST or not any(map(is_large, region.walk())):
            return region
        graph = Graph(region, self._in_place)
        for seed in filter(is_large, graph.seeds()):
            groups = list(graph.groups(seed))
            if loop := self._chosen(next(self._seed_numbers), groups, target):
                group = groups[loop.tiling.group]
                graph.substitute(group, tiled(group, loop.tiling.size, f"#tile {len(self.schedule)}"))
                self.schedule.append(loop)
        return replace(region, ops=tuple(self._inside(op, target, depth) for op in graph.ops))

    def _inside(self, op: Op[Any], target: Target, depth: int) -> Op[Any]:
        if op.name == "tiles":
            # The outer loop has the threads, unless it turns out to have a single tile.
            target, depth = replace(target, threads=target.threads and not isinstance(op.attrs.count, int)), depth + 1
        return (
            replace(op, regions=tuple(self._region(inner, target, depth) for inner in op.regions)) if op.regions else op
        )

    def _chosen(self, seed: int, groups: Sequence[Group], target: Target) -> TiledLoop | None:
        models = [Model(group, target) for group in groups]
        if target.schedule is None:
            tilings = [Tiling(seed, number, model.best_size()) for number, model in enumerate(models)]
        else:
            tilings = [each for each in target.schedule if each.seed == seed and each.group < len(groups)]
        loops = [
            TiledLoop.of(tiling, groups[tiling.group], models[tiling.group].estimate(tiling.size))
            for tiling in tilings
            if 0 < tiling.size < typical(groups[tiling.group].length)
        ]
        best = max(loops, key=lambda loop: loop.estimate.net_gain, default=None)
        return best if best and (target.schedule is not None or best.estimate.net_gain > 0) else None
