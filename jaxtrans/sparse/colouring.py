"""Groups the columns of a pattern so that one product with a vector gives the entries of a whole group."""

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
    return _greedy(columns, np.arange(pattern.shape[1]), is_symmetric=False)


def symmetric_colours(pattern: Any) -> tuple[Array, Array]:
    """The colour of each column, and its rank. An entry is read from whichever of its two columns has the lower rank.

    Long columns come first, so one full row and column take two colours and not all.
    """
    columns = pattern.tocsc()
    ranks = np.argsort(np.argsort(-np.diff(columns.indptr), kind="stable"))
    return _greedy(columns, ranks, is_symmetric=True), ranks


def long_rows(pattern: Any) -> Array:
    """Those that had better be left to reverse mode: a row takes as many colours as it has entries."""
    lengths = np.diff(pattern.tocsr().indptr)
    descending = np.append(np.sort(lengths)[::-1], 0)
    # Reverse mode costs about twice as much, and a second pass has to be well worth it.
    costs = descending + 2 * np.arange(len(descending))
    count = int(np.argmin(costs))
    return np.asarray(lengths > descending[count] if 2 * costs[count] < costs[0] else np.zeros(len(lengths), bool))


def _greedy(columns: Any, ranks: Array, is_symmetric: bool) -> Array:
    """Each row has the colours of its entries as bits: those of all, and those of the ones that are read."""
    present, read = [0] * columns.shape[0], [0] * columns.shape[0]
    found, starts, rank_of = np.full(len(ranks), -1), columns.indptr.tolist(), ranks.tolist()
    for column in np.argsort(ranks).tolist():
        rows = columns.indices[starts[column] : starts[column + 1]].tolist()
        own = [row for row in rows if rank_of[row] >= rank_of[column]] if is_symmetric else rows
        if not own:
            continue
        taken = 0
        for row in own:
            taken |= present[row]
        for row in rows if is_symmetric else ():
            taken |= read[row]
        bit = ~taken & (taken + 1)
        found[column] = bit.bit_length() - 1
        for row in rows:
            present[row] |= bit
        for row in own if is_symmetric else ():
            read[row] |= bit
    return found
