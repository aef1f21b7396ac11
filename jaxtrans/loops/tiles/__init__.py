"""Splits an axis that several ops share, and computes them all tile by tile, so that their results stay in the cache.

    h = tanh(x @ w)        # f32[8192, 512]            for tile on threads:
    y = (h @ v).max(1)                           ->        h = tanh(x[tile] @ w)        # f32[64, 512]
                                                           y[tile] = (h @ v).max(1)

The same step puts the batch of a vmapped loop outside it, gives a stencil's stages a halo, and gives each part of a
scatter a sum of its own. `axes` has the ops' access maps, `groups` finds what can share a loop, `costs` chooses a
group and a size, and `emission` makes the `tiles` op. A tile's own ops are then tiled in turn.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Module, Op, Region
from jaxtrans.loops.target import Target
from jaxtrans.loops.tiles.costs import Model, is_large
from jaxtrans.loops.tiles.emission import tiled
from jaxtrans.loops.tiles.groups import Graph

_DEEPEST_NEST = 2


def in_tiles(module: Module, target: Target, in_place: Container[Op[Any]] = ()) -> Module:
    """`module` with `tiles` ops wherever the cost model expects a gain.

    The ops `in_place` stay out of them: each changes a few elements of an array, all of which the tiles would write.
    """
    functions = {key: replace(f, body=_tiled(f.body, target, in_place)) for key, f in module.functions.items()}
    main = replace(module.main, body=_tiled(module.main.body, target, in_place))
    return replace(module, main=main, functions=functions)


def _tiled(region: Region, target: Target, in_place: Container[Op[Any]], depth: int = 0) -> Region:
    if depth == _DEEPEST_NEST or not any(map(is_large, region.walk())):
        return region
    graph = Graph(region, in_place)
    for seed in filter(is_large, graph.seeds()):
        choices = [(*Model(group, target).best(), group) for group in graph.groups(seed)]
        gain, size, group = max(choices, key=lambda choice: choice[0], default=(0, 0, None))
        if group and gain > 0:
            graph.substitute(group, tiled(group, size))

    def inside(op: Op[Any]) -> Op[Any]:
        is_tile = op.name == "tiles"
        regions = tuple(
            _tiled(inner, replace(target, threads=False) if is_tile else target, in_place, depth + is_tile)
            for inner in op.regions
        )
        return replace(op, regions=regions) if regions else op

    return replace(region, ops=tuple(map(inside, graph.ops)))
