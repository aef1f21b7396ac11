"""Tiles a nest that walks a transposed array, so that each cache line is used up before it is evicted.

for i in 256:                          for I in 16: for J in 16:
    for j in 256:              ->          for i in 16: for j in 16:
        y[i, j] = x[j, i]                      y[16*I + i, 16*J + j] = x[16*J + j, 16*I + i]
"""

from dataclasses import replace

from jaxtrans.ir import Dim, dims
from jaxtrans.ir.dims import typical
from jaxtrans.loops import nodes as n
from jaxtrans.loops.folding import position
from jaxtrans.loops.indices import linear_form
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import INDEX, Block, Statement
from jaxtrans.loops.passes.nests import is_straight
from jaxtrans.loops.traverse import Substitution, accumulations, index_in, map_bodies, operands, parts
from jaxtrans.loops.writer import Writer


def tile(block: Block, writer: Writer) -> Block:
    """`block` with every pair of loops tiled whose inner one runs across the rows of an array."""

    def visit(statement: Statement) -> Statement:
        if isinstance(statement, n.For) and len(statement.body) == 1:
            (inner,) = statement.body
            if isinstance(inner, n.For) and _crosses_rows(statement, inner):
                return _tiled(statement, inner, writer)
        return map_bodies(statement, lambda body: tile(body, writer))

    return tuple(map(visit, block))


def _crosses_rows(outer: n.For, inner: n.For) -> bool:
    for loop in (outer, inner):
        if not loop.independent or loop.start != 0 or linear_form(loop.stop)[0]:
            return False
        if typical(loop.stop) < current_machine().least_tiled_side:
            return False
    if not is_straight(inner.body) or accumulations(inner):
        return False
    steps = [linear_form(index_in(part))[0] for statement in inner.body for part in parts(operands(statement))]
    return any(
        step.get(outer.counter) == 1 and typical(step.get(inner.counter, 0)) >= current_machine().tile_side
        for step in steps
    )


def _tiled(outer: n.For, inner: n.For, writer: Writer) -> n.For:
    def cut(loop: n.For) -> tuple[n.For, Block, n.For, Dim]:
        """The loop over tiles, what works out a tile's side, the loop within a tile, and the old counter."""
        count = (loop.stop + current_machine().tile_side - 1) // current_machine().tile_side
        tiles, within = writer.counter(0, count), writer.counter(0, current_machine().tile_side)
        first = current_machine().tile_side * dims.variable(tiles)
        side: Dim = current_machine().tile_side
        with writer.scope() as setup:
            if loop.stop % current_machine().tile_side != 0:
                left = writer.apply(
                    "min", position(current_machine().tile_side, INDEX), position(loop.stop - first, INDEX)
                )
                side = writer.index(left, (1, current_machine().tile_side))
        over_tiles, in_tile = replace(loop, counter=tiles, stop=count), replace(loop, counter=within, stop=side)
        return over_tiles, tuple(setup), in_tile, first + dims.variable(within)

    (tile_rows, height, rows, row), (tile_columns, width, columns, column) = cut(outer), cut(inner)
    body = Substitution({outer.counter: row, inner.counter: column}).block(inner.body)
    one_tile = replace(rows, body=(replace(columns, body=body),))
    return replace(tile_rows, body=(*height, replace(tile_columns, body=(*width, one_tile))))
