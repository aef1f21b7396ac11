"""How a program is one of several MPI ranks."""

from dataclasses import dataclass

from jaxtrans.ir.attrs import Mesh, Spec


@dataclass(frozen=True)
class Shard:
    """An array of which each rank has one part. Ranks are numbered along the mesh, row by row."""

    mesh: Mesh
    spec: Spec
    drops_axis: bool
    """Whether the axis that is cut, which then has size 1, is left out."""


@dataclass(frozen=True)
class Ranks:
    """Besides its arguments, the main function takes a communicator of this `size`."""

    size: int
    rank: int | None = None
    """The only rank that may run the program, if it is not the same for all."""
    parameter: str = "comm"
    """The communicator's keyword."""
    arguments: tuple[Shard | None, ...] = ()
    """For each flat argument of a program that is the same for all ranks. None stands for a whole array."""
    results: tuple[Shard | None, ...] = ()

    @property
    def requirement(self) -> str:
        """What to tell a user who starts it otherwise."""
        if self.rank is None:
            return f"this program needs {self.size} MPI ranks; start it with mpiexec -n {self.size}"
        return f"this program was traced as MPI rank {self.rank} of {self.size}, and runs only as that rank"
