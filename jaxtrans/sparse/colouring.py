"""Groups the columns of a pattern so that one product with a vector gives the entries of a whole group.

A set of colours is an integer with a bit for each.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxtrans.ir.moves import Array

# With a row that has nearly all of many columns, a search would take long and spare few colours.
_NEARLY_ALL = 0.95
_FEW_COLOURS = 256


def colours(pattern: Any) -> Array:
    """Greedily, so that no row has two columns of one colour. An empty column gets -1."""
    columns = pattern.tocsc()
    is_used = np.diff(columns.indptr) > 0
    if np.bincount(columns.indices, minlength=1).max() >= _NEARLY_ALL * np.count_nonzero(is_used) > _FEW_COLOURS:
        return np.where(is_used, np.cumsum(is_used) - 1, -1)
    found, in_row = np.full(pattern.shape[1], -1), [0] * pattern.shape[0]
    for column, rows in _nonempty(columns, range(pattern.shape[1])):
        found[column] = colour = _first_free_colour(in_row[row] for row in rows)
        for row in rows:
            in_row[row] |= 1 << colour
    return found


def symmetric_colours(pattern: Any) -> tuple[Array, Array]:
    """The colour of each column, and its rank. An entry is read from whichever of its two columns has the lower rank.

    Long columns come first, so one full row and column take two colours and not all.
    """
    columns = pattern.tocsc()
    ranks = np.argsort(np.argsort(-np.diff(columns.indptr), kind="stable"))
    found, rank_of = np.full(len(ranks), -1), ranks.tolist()
    in_row, read_in_row = [0] * len(ranks), [0] * len(ranks)
    for column, rows in _nonempty(columns, np.argsort(ranks).tolist()):
        read_here = [row for row in rows if rank_of[row] >= rank_of[column]]
        if not read_here:
            continue
        # The entries that are read from it must be alone in their colour, and it must not spoil those of others.
        taken = [*(in_row[row] for row in read_here), *(read_in_row[row] for row in rows)]
        found[column] = colour = _first_free_colour(taken)
        for row in rows:
            in_row[row] |= 1 << colour
        for row in read_here:
            read_in_row[row] |= 1 << colour
    return found, ranks


def long_rows(pattern: Any) -> Array:
    """The rows that had better be left to reverse mode: a row takes as many colours as it has entries."""
    lengths = np.diff(pattern.tocsr().indptr)
    descending = np.append(np.sort(lengths)[::-1], 0)
    # Reverse mode costs about twice as much, and a second pass has to be well worth it.
    costs = descending + 2 * np.arange(len(descending))
    count = int(np.argmin(costs))
    return np.asarray(lengths > descending[count] if 2 * costs[count] < costs[0] else np.zeros(len(lengths), bool))


def _nonempty(columns: Any, order: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
    """Each column that has entries, with their rows."""
    starts = columns.indptr.tolist()
    for column in order:
        if rows := columns.indices[starts[column] : starts[column + 1]].tolist():
            yield column, rows


def _first_free_colour(taken: Iterable[int]) -> int:
    """The lowest bit that is clear in all these sets of colours."""
    bits = functools.reduce(operator.or_, taken)
    return (~bits & (bits + 1)).bit_length() - 1
