"""Carries out a parsed command line."""

import ast
import contextlib
import dataclasses
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.extend.core

from jaxtrans import ir
from jaxtrans.backend import Backend
from jaxtrans.check import Report
from jaxtrans.cli import debugging
from jaxtrans.cli.bench import bench
from jaxtrans.cli.examples import choose_examples
from jaxtrans.cli.exit_code import ExitCode
from jaxtrans.cli.loading import EXAMPLES_NAME, load_function
from jaxtrans.cli.specs import SpecError, SpecReader
from jaxtrans.cli.terminal import Terminal
from jaxtrans.cli.transformations import Subject, batched, by_position, differentiated, positions_of
from jaxtrans.driver.pipeline import Emitted, Transformed, emit, transform
from jaxtrans.driver.registry import backend_class, targets
from jaxtrans.errors import MissingToolError, TranspileError
from jaxtrans.frontend.names.programs import origin_of, program_name
from jaxtrans.frontend.tracing import Trace, trace
from jaxtrans.program import Program
from jaxtrans.progress import stage

_REPORT_STYLES = {"agrees": "green", "differs": "red", "inconclusive": "yellow"}


def run(options: Namespace, terminal: Terminal) -> ExitCode:
    """The result is left in `terminal`."""
    if options.devices:
        _use_cpu_devices(options.devices)
    target = options.target or (_target_of(Path(options.verify)) if options.verify else _target_for(options))
    kind = backend_class(target)
    backend = kind(dict(_backend_option(text, kind) for text in options.option))
    # Without the flag, the user's module is free to choose.
    with jax.enable_x64(True) if options.x64 else contextlib.nullcontext():
        subject, origin = _subject(options)
        name = _name(options, subject, backend, terminal)
        with stage(f"Tracing {name}"):
            traced = _trace(subject, name, origin)
        if options.name is None and callable(subject.function):
            traced = dataclasses.replace(traced, origin=origin_of(subject.function))
        if options.show == "jaxpr":
            terminal.set_result(str(traced.jaxpr), "text")
            return ExitCode.FINE
        with stage(f"Translating {name}"), traced.settings.applied():
            program = transform(
                traced,
                backend,
                stabilize=options.stabilize,
                widen=options.widen,
                mpi=options.mpi,
                structure=not options.flat,
                donated=_donated(traced, options.donate),
            )
        _describe(program, origin, options, terminal)
        if options.show == "ir":
            terminal.set_result(ir.show(program.module), "text")
            return ExitCode.FINE
        if options.show:
            with traced.settings.applied():
                terminal.set_result(_loops(program, backend, options.show), "text")
            return ExitCode.FINE
        if options.find_error is not None:
            return debugging.find_error(subject, options.find_error, terminal)
        if options.find_nan:
            return debugging.find_nan(subject, program, terminal)
        if options.shrink:
            return debugging.shrink(program, target, backend, options, terminal)
        with stage(f"Emitting {name}"), traced.settings.applied():
            emitted = emit(program, backend)
        return _check_and_deliver(emitted, target, options, terminal)


def _donated(traced: Trace, chosen: Sequence[str]) -> list[int]:
    parameters = [place.name for place in traced.arguments.places]
    return traced.arguments.donated(positions_of(chosen, parameters, "--donate"), ())


def _loops(program: Transformed, backend: Backend, shown: str) -> str:
    """The loop nests that the backend asks for, those after each pass that changes them, or their schedule."""
    from jaxtrans.loops import compiler, printer
    from jaxtrans.loops.tiles.schedule import show_schedule

    stages: list[compiler.Stage] = []
    with compiler.observing(stages.append):
        emit(program, backend)
    if not stages:
        raise TranspileError("this target prints array operations, and makes no loops; try --target cpp")
    if shown == "schedule":
        return show_schedule(stages[-1].schedule)
    titles: dict[str, str] = {}
    for each in stages:
        if shown == "passes":
            titles.setdefault(printer.show(each.procedure), f"# after {each.name}\n")
        elif each.name == compiler.LAST_STAGE:
            titles[printer.show(each.procedure)] = ""
    return "\n".join(title + text for text, title in titles.items())


def _use_cpu_devices(count: int) -> None:
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        raise TranspileError("--devices comes too late, as JAX has already started in this process") from None


def _target_for(options: Namespace) -> str:
    """python, unless loops are asked for or the output is named like another target's file."""
    if options.show in ("loops", "passes", "schedule"):
        return "cpp"
    output = options.output
    is_file = output and Path(output).suffix not in ("", ".py") and not Path(output).is_dir()
    return (output and is_file and _target_with_suffix({Path(output).suffix})) or "python"


def _target_with_suffix(suffixes: set[str]) -> str | None:
    for target in targets():
        with contextlib.suppress(TranspileError):
            if backend_class(target).suffix in suffixes - {".py"}:
                return target
    return None


def _target_of(edited: Path) -> str:
    """The target that an edited file, or the one program in a folder, was emitted for."""
    if not edited.exists():
        raise TranspileError(f"no such file: {edited}")
    files = sorted(edited.iterdir()) if edited.is_dir() else [edited]
    if target := _target_with_suffix({file.suffix for file in files}):
        return target
    sources = [file.read_bytes() for file in files if file.suffix == ".py"]
    if not sources:
        raise TranspileError(f"cannot tell which target {edited} is for; give --target")
    imported = {name for text in sources for name in re.findall(rb"^(?:import|from) (\w+)", text, re.MULTILINE)}
    return "python" if b"jax" in imported else "torch" if b"torch" in imported else "numpy"


def _backend_option(text: str, kind: type[Backend]) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise TranspileError(f"bad --option {text!r}: write KEY=VALUE")
    default = kind.default_options.get(key)
    if isinstance(default, str):
        return key, value
    parsed: object = value
    with contextlib.suppress(ValueError, SyntaxError):
        parsed = ast.literal_eval(value.capitalize() if value.lower() in ("true", "false", "none") else value)
    if isinstance(default, bool):
        if parsed not in (True, False):
            raise TranspileError(f"bad --option {text!r}: {key} is true or false")
        return key, bool(parsed)
    if isinstance(default, (int, float)) and not isinstance(parsed, (int, type(default))):
        raise TranspileError(f"bad --option {text!r}: {key} is a number, like its default {default}")
    return key, parsed


def _subject(options: Namespace) -> tuple[Subject, str | None]:
    """What to trace, and where its example arguments come from if not from the user."""
    function, name, module = load_function(options.function)
    name, reader = name.replace(".", "_"), SpecReader()
    if isinstance(function, (jax.extend.core.ClosedJaxpr, jax.extend.core.Jaxpr)):
        if options.arg or options.derivatives or options.vmap:
            raise TranspileError(f"{name} is a jaxpr, which has its own types and takes no transformation")
        return Subject(function, name), "the jaxpr"
    if not callable(function):
        raise TranspileError(f"{name} is of type {type(function).__name__}, not a function")
    examples = choose_examples(function, name, module, options.arg, reader)
    subject = by_position(function, name, examples)
    if options.derivatives:
        subject = differentiated(subject, set(options.derivatives), options.wrt, options.sparse)
    if options.vmap is not None:
        subject = batched(subject, _batch_size(options.vmap, reader))
    return subject, examples.origin


def _batch_size(text: str, reader: SpecReader) -> Any:
    with contextlib.suppress(SpecError):
        if len(shape := reader.shape(text)) == 1:
            return shape[0]
    raise TranspileError(f"bad --vmap {text!r}: the size is a whole number, or a name such as batch")


def _name(options: Namespace, subject: Subject, backend: Backend, terminal: Terminal) -> str:
    name = program_name(subject.name if options.name is None else options.name)
    if options.name not in (None, name):
        terminal.warning(f"{options.name!r} is not a valid and free name on every target; using {name}")
    edited = Path(options.verify or "")
    if options.name is None and edited.suffix == backend.suffix and edited.is_file():
        # A file that was saved with --name is named like its function.
        called = {word.decode() for word in re.findall(rb"(\w+)\(", edited.read_bytes())}
        return edited.stem if name not in called and edited.stem in called else name
    return name


def _trace(subject: Subject, name: str, origin: str | None) -> Trace:
    try:
        return trace(subject.function, subject.args, static_argnums=tuple(subject.static_argnums), name=name)
    except TranspileError as error:
        if origin is None or type(error) is not TranspileError:
            raise
        advice = f"--arg gives others, and so does {EXAMPLES_NAME} in the module"
        raise TranspileError(f"{error}\n  The example arguments were {_from(origin)}; {advice}.") from error


def _from(origin: str) -> str:
    return origin if origin.endswith("scalars") and " and " not in origin else f"from {origin}"


def _describe(program: Transformed, origin: str | None, options: Namespace, terminal: Terminal) -> None:
    if origin:
        types = [f"{label}: {type_}" for label, type_ in zip(program.trace.arguments.labels, program.argument_types)]
        terminal.note(f"no --arg, so the arguments are {_from(origin)}: {_abridged(types)}")
    for rewrite in program.rewrites:
        terminal.note(f"rewritten: {rewrite}" if options.widen else f"stabilized: {rewrite}")
    for flag in ("stabilize", "widen") if not program.rewrites else ():
        if getattr(options, flag):
            terminal.note(f"--{flag} found nothing to rewrite")


def _abridged(items: Sequence[str], limit: int = 8) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def _check_and_deliver(emitted: Emitted, target: str, options: Namespace, terminal: Terminal) -> ExitCode:
    program = Program(emitted)
    report = _check(program, options, terminal)
    if report is not None:
        terminal.note(f"{options.verify or program.name}: {report}", _REPORT_STYLES[report.status])
        if report.status == "differs":
            if not options.verify:
                terminal.note("nothing was emitted; --no-check emits it all the same")
            return ExitCode.DISAGREES
    if options.output not in (None, "-"):
        path = program.save(options.output, overwrite=options.force, example=not options.no_example)
        terminal.note(f"saved {path}")
    elif not options.verify:
        output = emitted.output
        terminal.set_result(output.standalone or output.source, emitted.backend.language)
        if output.weights_file:
            terminal.warning(f"this source reads its weights from {output.weights_file}; -o saves both")
    if options.bench:
        with stage(f"Timing {program.name}"):
            timings = bench(emitted, program, target)
        terminal.note(timings)
    return ExitCode.FINE


def _check(program: Program, options: Namespace, terminal: Terminal) -> Report | None:
    if options.no_check:
        return None
    try:
        return program.verify(options.verify) if options.verify else program.check()
    except MissingToolError as error:
        if options.verify:
            raise
        terminal.warning(f"the source was not checked against JAX: {error}")
        return None
