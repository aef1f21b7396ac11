"""The way from a traced function to emitted source."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from jaxtrans import ir
from jaxtrans.backend import Backend, Output
from jaxtrans.driver.widen import Widening, choose_widening
from jaxtrans.emit.files import write_files
from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.frontend.marks import holds_stabilized_call
from jaxtrans.frontend.names.closures import ClosedOver
from jaxtrans.frontend.pullback import trace_pullback
from jaxtrans.frontend.tracing import Trace
from jaxtrans.frontend.translate import translate
from jaxtrans.frontend.weights import StoredArrays
from jaxtrans.ir import Module, Type, sizes
from jaxtrans.ir.types import F64
from jaxtrans.legalize.legalizer import legalize
from jaxtrans.legalize.repeats import stack_lists
from jaxtrans.passes.derivation import as_derived
from jaxtrans.passes.donation import with_aliases
from jaxtrans.passes.rewrites import Rewrite, listed
from jaxtrans.passes.structure import Capabilities, recover_structure
from jaxtrans.simplify.hoist import hoist_invariants
from jaxtrans.simplify.simplifier import MaskKeeper, Simplifier
from jaxtrans.spmd.job import join_job
from jaxtrans.spmd.mpi import distribute

Pass: TypeAlias = Callable[[Module], Module]


@dataclass(frozen=True, eq=False)
class Transformed:
    """A traced function as IR, after the passes that the user asked for."""

    trace: Trace
    module: Module
    rewrites: tuple[str, ...]
    """What `stabilize` and `widen` changed."""
    reference_module: Module
    """The program after the user's passes, but before it is stabilized or split among MPI ranks."""
    has_user_passes: bool
    """If so, `reference_module` takes the original's place in checks."""
    structure: bool = True
    """Whether the user's functions and loops are to be recovered."""
    pullback: "Transformed | None" = None
    """For the option `custom_vjp`: the function with its backward pass."""
    functional: "Transformed | None" = None
    """For a backend that `lifts_weights`: the function that takes them."""
    is_stabilized: bool = False
    """Whether `stabilize` was asked for, even if it changed nothing. A derivative may still need it."""
    widening: Widening | None = None

    @property
    def argument_types(self) -> list[Type]:
        return [value.type for value in self.module.main.body.params]

    @property
    def result_types(self) -> list[Type]:
        return [value.type for value in self.module.main.body.results]


@dataclass(frozen=True, eq=False)
class Emitted:
    """A program's source, and all that it was made from."""

    program: Transformed
    backend: Backend
    lowered: Module
    output: Output

    @property
    def name(self) -> str:
        return self.lowered.main.name

    @property
    def file_name(self) -> str:
        return self.name + self.backend.suffix

    def load(self) -> Callable[..., Any]:
        """Builds and loads the source."""
        with self.on_disk() as path:
            return self.load_file(path)

    def build_alike(self, module: Module) -> Callable[..., Any]:
        """Emits, builds and loads another module, for the same target with the same options."""
        backend = type(self.backend)(self.backend.options)
        return emit(replace(self.program, module=module, pullback=None, functional=None), backend).load()

    def load_file(self, path: Path) -> Callable[..., Any]:
        """Builds and loads a saved main file."""
        if self.lowered.ranks:
            join_job()
        return self.backend.load(self.lowered, path)

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The main file, in a temporary folder with its side files."""
        with tempfile.TemporaryDirectory(prefix="jaxtrans-") as folder:
            write_files(Path(folder), {**self.output.side_files, self.file_name: self.output.source})
            yield Path(folder, self.file_name)


def transform(
    trace: Trace,
    backend: Backend,
    *,
    stabilize: bool = False,
    widen: bool | Widening = False,
    passes: Sequence[Pass] = (),
    mpi: bool = False,
    structure: bool = True,
    donated: Collection[int] = (),
    fixed_weights: bool = False,
) -> Transformed:
    """Translates to IR, and applies in turn the user's passes, the stabilizing rewrites, float64 and the split for MPI.

    `donated` has the positions of the flat arguments whose memory a result may take. With `fixed_weights`, nobody will
    replace what the function closes over, so all of it is constant.
    """
    if trace.lost_changes.affect_results:
        raise UnsupportedError(trace.lost_changes.message(trace.name))
    if trace.lost_changes.labels:
        warnings.warn(trace.lost_changes.message(trace.name), stacklevel=3)
    stabilize = stabilize or holds_stabilized_call(trace.jaxpr)
    if backend.options.get("custom_vjp"):
        if passes or mpi:
            raise TranspileError("the option custom_vjp cannot be combined with passes or with MPI")
        plain = type(backend)({**backend.options, "custom_vjp": False})
        pullback = transform(trace_pullback(trace), plain, stabilize=stabilize, widen=widen, structure=structure)
        function = transform(trace, plain, stabilize=stabilize, widen=widen, structure=structure, donated=donated)
        return replace(function, rewrites=pullback.rewrites, pullback=pullback)
    steps = _Steps(stabilize, widen, passes, mpi, structure, fixed_weights)
    program = _donating(_transformed(trace, backend, steps, lifts_weights=False), donated)
    if backend.lifts_weights:
        functional = _transformed(trace, backend, replace(steps, widen=program.widening or False), lifts_weights=True)
        return replace(program, functional=_donating(functional, donated))
    return program


@dataclass(frozen=True)
class _Steps:
    """What `transform` was asked for."""

    stabilize: bool
    widen: bool | Widening
    """Or what has been chosen for another translation of the trace."""
    passes: Sequence[Pass]
    mpi: bool
    structure: bool
    fixed_weights: bool


def _donating(program: Transformed, donated: Collection[int]) -> Transformed:
    return replace(program, module=with_aliases(program.module, donated))


def _transformed(trace: Trace, backend: Backend, steps: _Steps, lifts_weights: bool) -> Transformed:
    # Passes have to see inside the library functions that a backend would rather keep whole.
    idioms = frozenset[str]() if steps.stabilize or steps.widen or steps.passes else backend.idioms
    pattern = None if steps.passes else getattr(trace.function, "__jaxtrans_pattern__", None)
    # The user's passes and a sparse pattern may rely on any array's elements.
    are_constants = steps.fixed_weights or bool(steps.passes) or pattern is not None
    module = translate(
        trace.jaxpr,
        trace.name,
        trace.signature,
        traces_jax=backend.traces_jax,
        has_autograd=backend.has_autograd,
        lifts_weights=lifts_weights,
        widens_approximations=steps.widen if isinstance(steps.widen, bool) else bool(steps.widen.parts),
        idioms=idioms,
        closed_over=trace.closed_over,
        stored=None if are_constants else _stored_arrays(trace, backend),
        builder=MaskKeeper if steps.stabilize else Simplifier,
    )
    module = replace(module, pattern=pattern)
    sizes.definitions([value.type for value in module.main.body.params])
    for user_pass in steps.passes:
        module = _apply(user_pass, module)
    reference_module = module
    rewrites: list[Rewrite] = []
    if steps.stabilize:
        from jaxtrans.passes.stabilize import stabilize

        module, rewrites = stabilize(module)
    widening = None
    if steps.widen:
        widening = choose_widening(trace, module, backend) if steps.widen is True else steps.widen
        if steps.widen is True and not widening.parts and F64 in module.dtypes():
            # JAX's special functions do not need their float64 forms either.
            return _transformed(trace, backend, replace(steps, widen=widening), lifts_weights)
        module, widened = widening.applied(module)
        rewrites += widened
    if steps.mpi:
        module = distribute(module)
    return Transformed(
        trace,
        module,
        listed(rewrites),
        reference_module,
        bool(steps.passes),
        steps.structure,
        is_stabilized=steps.stabilize,
        widening=widening,
    )


def _stored_arrays(trace: Trace, backend: Backend) -> StoredArrays | None:
    stored = StoredArrays(trace.closed_over or ClosedOver(None), trace.name)
    return stored if backend.stores_weights(stored.sizes_in(trace.jaxpr)) else None


def emit(program: Transformed, backend: Backend) -> Emitted:
    """Brings the program down to what `backend` supports, and has it write the source."""
    lowered = _lowered(program, backend)
    lowered = replace(lowered, pullback=_lowered(program.pullback, backend)) if program.pullback else lowered
    lowered = replace(lowered, functional=_lowered(program.functional, backend)) if program.functional else lowered
    return Emitted(program, backend, lowered, backend.emit(lowered))


def _lowered(program: Transformed, backend: Backend) -> Module:
    # A compiler has to see all of a sparse derivative to leave out its zeros.
    is_sparse = any(op.name == "unsigned_zeros" for op in program.module.walk())
    module, drop_zeros = program.module, bool(backend.options.get("drop_zeros"))
    if not backend.flat_ops:
        # Under another library's transformations an update takes a helper, which reads worse than padding.
        module = as_derived(module, backend.supports, drop_zeros=drop_zeros, keeps_padding=backend.has_autograd)
    has_structure = program.structure and not (backend.flat_ops and is_sparse)
    module = backend.specialize(module)
    if module.preparation:
        derivation = _legal(module.preparation.derivation, backend, has_structure)
        module = replace(module, preparation=replace(module.preparation, derivation=derivation))
    return _legal(module, backend, has_structure)


def _legal(module: Module, backend: Backend, has_structure: bool) -> Module:
    if not has_structure:
        return legalize(module, backend)
    # Once work is inside a function, it can no longer leave the loop around the call.
    flat = module if backend.traces_jax else hoist_invariants(module)
    module = recover_structure(flat, Capabilities(backend.supports, backend.flat_ops))
    if not all(backend.supports(op) for op in module.walk() if op.name == "repeat"):
        module = stack_lists(module, float64=False)
    return legalize(module, backend)


def _apply(user_pass: Pass, module: Module) -> Module:
    about = f"the pass {getattr(user_pass, '__name__', user_pass)}"
    if not callable(user_pass):
        raise TranspileError(f"{about} is not a function from a Module to a Module")
    result = user_pass(module)
    if not isinstance(result, Module):
        raise TranspileError(f"{about} returned a {type(result).__name__}, not a Module")
    try:
        ir.verify(result)
    except Exception as error:
        raise TranspileError(f"{about} returned an invalid program: {error}") from error
    before, after = module.main.body, result.main.body
    if (len(after.params), len(after.results)) != (len(before.params), len(before.results)):
        raise TranspileError(f"{about} changed the number of the program's arguments or results")
    return result
