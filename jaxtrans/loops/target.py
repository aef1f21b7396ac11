"""What a backend tells the loop layer about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxtrans.ir import Dim
from jaxtrans.loops.machine import Machine


@dataclass(frozen=True)
class Tiling:
    """One choice of a schedule. It has no effect unless the program has such a group, longer than `size`."""

    seed: int
    """Counts the large ops in the order in which the scheduler comes to them. The group starts at this one."""
    group: int
    """Counts the groups that start there."""
    size: int


@dataclass(frozen=True)
class Target:
    """The defaults ask for plain loops: no library and no threads."""

    routines: Mapping[str, Callable[..., Dim | None] | None] = field(default_factory=dict)
    """The library's routines, which docs/loops.md lists. Each has None, or a function from the element type and the
    routine's sizes to the bytes of scratch that it needs, which may give None too."""
    threads: bool = False
    """Whether loops may be marked for threads."""
    stack_bytes: int = 1 << 16
    """The most that buffers may take of the stack."""
    drop_zeros: bool = False
    """Whether a product with a constant zero is zero, although that is wrong for NaN and infinity."""
    float64: bool = False
    """Whether long float32 sums may be kept in float64. If not, no type is used that the module does not have."""
    choices: bool = False
    """Whether a call may take a `Choice`. If not, a loop over a list of arrays first copies them into one."""
    thread_scratch: bool = False
    """Whether a threaded loop may have `scratch`. If not, one whose buffers outgrow the stack gets no threads."""
    in_place: bool = False
    """Whether a procedure may have `updates`. If not, donated arguments are left as they are."""
    bit_masks: bool = False
    """Whether a choice between a float and 0.0 by a known mask may become an `and` of its bits, between `bitcast`s."""
    machine: Machine = field(default_factory=Machine)
    schedule: Sequence[Tiling] | None = None
    """The groups of ops that are computed tile by tile. With None, the cost model chooses them."""
