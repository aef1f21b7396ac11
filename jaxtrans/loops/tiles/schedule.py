"""What the scheduler has chosen and why, as data and as the text of `--show schedule`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxtrans.ir import Dim, Span
from jaxtrans.loops.target import Tiling
from jaxtrans.loops.tiles.costs import Estimate
from jaxtrans.loops.tiles.groups import Group


@dataclass(frozen=True)
class TiledLoop:
    """A tiling that was applied. Given to a `Target`, the tilings of a schedule make the same loops again."""

    tiling: Tiling
    length: Dim
    ops: tuple[str, ...]
    span: Span | None
    estimate: Estimate

    @classmethod
    def of(cls, tiling: Tiling, group: Group, estimate: Estimate) -> "TiledLoop":
        return cls(tiling, group.length, tuple(op.name for op in group.members), group.span, estimate)


def show_schedule(schedule: Sequence[TiledLoop]) -> str:
    """A paragraph for each loop."""
    return "\n".join(map(_paragraph, schedule)) or "no ops are computed tile by tile\n"


def _paragraph(loop: TiledLoop) -> str:
    origin = f", from {loop.span}" if loop.span else ""
    return (
        f"{loop.tiling} of {loop.length}{origin}\n"
        f"  ops: {' '.join(loop.ops)}\n"
        f"  gains: {_parts(loop.estimate.gains)}\n"
        f"  costs: {_parts(loop.estimate.costs)}\n"
    )


def _parts(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {amount:.3g}" for name, amount in amounts.items() if amount) or "none"
