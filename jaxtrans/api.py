"""`jaxtrans.transpile`."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxtrans.driver.pipeline import Pass, emit, transform
from jaxtrans.driver.registry import backend_class
from jaxtrans.frontend.tracing import trace
from jaxtrans.program import Program
from jaxtrans.progress import stage


def transpile(
    f: Any,
    /,
    *example_args: Any,
    target: str = "python",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    name: str | None = None,
    stabilize: bool = False,
    widen: bool = False,
    passes: Iterable[Pass] = (),
    mpi: bool = False,
    options: Mapping[str, object] | None = None,
    structure: bool = True,
) -> Program:
    """Turns a JAX function into source for `target`. Nothing is built until the program is first called.

    Args:
        f: Any traceable callable, or a jaxpr.
        example_args: Arrays, Python scalars or `jax.ShapeDtypeStruct`s, in any pytrees. They give types only,
            except to `widen`. Other leaves are static.
        target: One of `jaxtrans.targets()`.
        kwargs: Example keyword arguments, traced like the others.
        static_argnums: Positions of the arguments whose values are fixed in the source.
        static_argnames: The same, by name.
        donate_argnums: Positions of the arguments whose memory a result may take. A call may overwrite them.
        donate_argnames: The same, by name.
        name: The name of the emitted function, adjusted if it is not valid on every target. By default, that of `f`.
        stabilize: Mend masked NaNs, removable singularities, and expressions such as `log(1 + exp(x))`.
        widen: Compute in float64 the least part of `f` that makes its results true on the examples.
        passes: Functions from `jaxtrans.ir.Module` to `jaxtrans.ir.Module`, applied in order.
        mpi: Emit the code of one MPI rank, which takes and returns its own shard.
        options: The target's own options.
        structure: Recover the functions and the Python loops of `f`. If false, the output is flat.

    Raises:
        UnsupportedError: `f` holds operations that the target cannot express.
        TranspileError: `f` cannot be traced, or another argument is not valid.
    """
    backend = backend_class(target)(options)
    with stage("Tracing"):
        traced = trace(f, example_args, kwargs, static_argnums, static_argnames, name)
    donated = traced.arguments.donated(donate_argnums, donate_argnames)
    with stage(f"Translating {traced.name}"), traced.settings.applied():
        program = transform(
            traced,
            backend,
            stabilize=stabilize,
            widen=widen,
            passes=tuple(passes),
            mpi=mpi,
            structure=structure,
            donated=donated,
        )
        return Program(emit(program, backend))
