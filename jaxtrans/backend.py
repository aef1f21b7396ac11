"""The interface between jaxtrans and a target. docs/backends.md is the guide to it."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.ir import Module, Op, leaf_paths, map_tree, sizes
from jaxtrans.weights_file import WeightsFile

__all__ = ["INTERFACE_VERSION", "Backend", "CallContext", "Example", "Output", "from_flat"]

INTERFACE_VERSION = 2


@dataclass(frozen=True)
class Output:
    """What a backend emits."""

    source: str
    """The main file, which is saved as the program's name plus the backend's suffix."""
    side_files: Mapping[str, str | bytes | WeightsFile] = field(default_factory=dict)
    """What the main file needs, by path relative to it: headers, weights."""
    project_files: Mapping[str, str | bytes] = field(default_factory=dict)
    """What is added when a whole folder is saved: build scripts, bindings."""
    standalone: str | None = None
    """One text for stdout, if `source` does not work by itself."""
    weights_file: str | None = None
    """The side file that even `standalone` needs."""
    requirements: tuple[str, ...] | None = None
    """What pip installs with the saved folder. None if Python cannot import the program."""


@dataclass(frozen=True)
class Example:
    """One call of the original, as flat NumPy arrays."""

    arguments: list[Any]
    results: list[Any]
    allowances: list[Any]
    """For each element of each result, how far from it a correct value may lie; infinite where any value will do."""
    period: int = 0
    """If not 0, a long argument may repeat this many elements over and over."""


@dataclass(frozen=True)
class CallContext:
    """How a compiled function is called."""

    is_flat: bool = False
    """Whether it takes the leaves as its arguments, and returns a tuple of leaves."""


class Backend(ABC):
    """A target. Subclass it, and name the class in the `jaxtrans.backends` entry point group.

    One instance serves one program. The module that it gets holds only ops that it `supports`, and its main function
    has the program's name.
    """

    interface_version: ClassVar[int]
    """The `INTERFACE_VERSION` that the backend was written for, as a literal."""
    suffix: ClassVar[str]
    """The main file's suffix, such as `.py`."""
    language: ClassVar[str] = "text"
    """The Pygments lexer that highlights the source."""
    default_options: ClassVar[Mapping[str, object]] = {}
    """The options that users may set, with their defaults."""
    traces_jax: ClassVar[bool] = False
    """Whether the output is JAX code. It then gets tracers and typed keys, and the IR keeps derivative rules."""
    has_autograd: ClassVar[bool] = False
    """Whether another library differentiates the output. Each custom rule is then kept, as a `CustomVjp`."""
    idioms: ClassVar[frozenset[str]] = frozenset()
    """Public JAX functions, such as `jax.numpy.linalg.solve`, that it wants as one `library` op. JAX code gets all."""
    flat_ops: ClassVar[int] = 0
    """A function or a loop of the user's is recovered only if that spares this many ops. A compiler optimizes flat code
    best, and a reader wants none."""

    def __init__(self, options: Mapping[str, object] | None = None) -> None:
        if unknown := [key for key in options or {} if key not in self.default_options]:
            known = ", ".join(self.default_options) or "none"
            raise TranspileError(f"unknown option {unknown[0]!r}; this target's options are: {known}")
        self.options = {**self.default_options, **(options or {})}

    @property
    def lifts_weights(self) -> bool:
        """Whether it wants `Module.functional`, in which closed-over weights are parameters."""
        return False

    def stores_weights(self, sizes: Sequence[int]) -> bool:
        """Whether closed-over arrays are to be `Weight`s, not constants. `sizes` counts each variable's elements."""
        return False

    def stand_in(self, leaf: Any) -> Any:
        """For an array of the target's own library, any NumPy array of its shape and dtype; else None.

        That is checked in its place, and the loaded function gets `leaf` itself.
        """
        return None

    def specialize(self, module: Module) -> Module:
        """`module` in a form of the target's own. It is still flat, and may hold ops that the backend lacks."""
        return module

    @abstractmethod
    def supports(self, op: Op[Any]) -> bool:
        """Whether the backend translates `op`. If not, the op is decomposed into simpler ones, or else refused."""

    @abstractmethod
    def emit(self, module: Module) -> Output:
        """The source. It is the same on every run, and making it needs no compiler."""

    def renewed_files(self, folder: Path, output: Output) -> Mapping[str, str]:
        """The files of other programs in `folder` that must change too, if `output` replaces some that they share."""
        return {}

    @abstractmethod
    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        """Builds and loads the main file at `path`, which may have been edited; its side files lie beside it.

        The result takes and returns the trees of `module.signature`. Unless the backend `traces_jax`, each leaf that
        it is given is a NumPy array of the right shape and dtype, in any memory layout. It must not need the files
        once it has been returned. For `jaxtrans.load` and after pickling, `module` is an outline, without ops.
        """

    def accelerate(self, loaded: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
        """A faster way to call `loaded`, for backends that can check arguments themselves.

        The result gets the user's arguments as they are, and passes any call that is not an exact fit to `fallback`.
        """
        return fallback

    def accelerate_in(
        self, context: CallContext, loaded: Callable[..., Any], fallback: Callable[..., Any]
    ) -> Callable[..., Any]:
        """As `accelerate`, for trees with classes in them, which jaxtrans flattens first."""
        return fallback

    def example_files(self, module: Module, example: Example) -> Mapping[str, str | bytes]:
        """Files for a saved folder that test the program against a call recorded from JAX."""
        return {}

    def as_jax(self, module: Module, loaded: Callable[..., Any]) -> Callable[..., Any]:
        """`loaded` as a function from flat JAX arrays to a list of them that XLA calls directly, on the CPU.

        It works under `jax.jit` and `jax.vmap`. Without it, `jaxtrans.jit` calls `loaded` through a host callback.
        """
        raise UnsupportedError("this target cannot run inside JAX; as_jax() needs the cpp target")


def from_flat(module: Module, run: Callable[[list[Any], list[int], list[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """What `Backend.load` returns, made from a function on flat arrays.

    `run(arrays, sizes, shapes)` returns the results. It gets the arguments, the values of the symbolic sizes in the
    order of `jaxtrans.loops.Program.sizes`, and the shape that each result has at those sizes.
    """
    body, paths = module.main.body, dict(leaf_paths(module.signature.arguments))
    types = [value.type for value in body.params]

    @functools.lru_cache(maxsize=256)
    def solved(*given: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
        known = sizes.solve(types, given)
        return tuple(known.values()), tuple(tuple(sizes.concrete(dim, known) for dim in y.shape) for y in body.results)

    def function(*arguments: Any) -> Any:
        arrays: list[Any] = [functools.reduce(operator.getitem, paths[k], arguments) for k in range(len(types))]
        values, shapes = solved(*[array.shape for array in arrays])
        return map_tree(run(arrays, list(values), list(shapes)).__getitem__, module.signature.result)

    return function
