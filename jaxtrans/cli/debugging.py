"""`--find-error`, `--find-nan` and `--shrink`."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans import diagnosis
from jaxtrans.backend import Backend
from jaxtrans.check import checker
from jaxtrans.cli.exit_code import ExitCode
from jaxtrans.cli.terminal import Terminal
from jaxtrans.cli.transformations import Subject
from jaxtrans.driver.pipeline import Transformed
from jaxtrans.errors import TranspileError
from jaxtrans.progress import stage
from jaxtrans.shrinking import predicates
from jaxtrans.shrinking.search import first_case, shrink_case


def find_error(subject: Subject, rtol: float, terminal: Terminal) -> ExitCode:
    """Prints the finding."""
    finding = diagnosis.find_error(
        subject.function, *subject.args, rtol=rtol, static_argnums=tuple(subject.static_argnums)
    )
    if finding is None:
        terminal.note(f"each result is within {rtol:g} of its true value for these arguments", "green")
        return ExitCode.FINE
    terminal.note(str(finding))
    return ExitCode.DISAGREES


def find_nan(subject: Subject, program: Transformed, terminal: Terminal) -> ExitCode:
    """Prints the finding."""
    traced, where = program.trace, "these arguments"
    arrays: Sequence[Any] = traced.examples
    if any(example is None for example in arrays):
        with stage("Looking for an input that gives NaN or inf"):
            suspect = checker.non_finite_input(program)
        if suspect is None:
            terminal.note("no NaN or inf in the results for generated inputs; --arg gives values of your own")
            return ExitCode.FINE
        arrays, where = suspect.arrays, suspect.describe(traced.arguments.labels)
        terminal.note(f"--arg gives no values, so this is for {where}")
    args, _ = traced.arguments.unflatten(arrays)
    finding = diagnosis.find_nan(subject.function, *args, static_argnums=tuple(subject.static_argnums))
    if finding is None:
        terminal.note(f"no NaN or inf reaches a result for {where}", "green")
        return ExitCode.FINE
    terminal.note(str(finding))
    return ExitCode.DISAGREES


def shrink(program: Transformed, target: str, backend: Backend, options: Namespace, terminal: Terminal) -> ExitCode:
    """Leaves the script in `terminal`, or saves it. Given only types, it looks for an input that fails."""
    traced = program.trace
    kinds: dict[str, Callable[..., predicates.Fails]] = {
        "nonfinite": predicates.not_finite,
        "raises": predicates.raises,
        "jit": lambda *_: predicates.jit_differs,
        "target": lambda *_: predicates.target_differs(target, options=backend.options, stabilize=options.stabilize),
    }
    has_values = all(example is not None for example in traced.examples)
    with traced.settings.applied(), checker.quietly(program):
        for arrays in [traced.examples] if has_values else (given.arrays for given in checker.inputs_of(program, 0)):
            case = first_case(traced, arrays)
            fails = kinds[options.shrink](case.function(), *case.args)
            if has_values or fails(case.function(), *case.args):
                break
        else:
            raise TranspileError(f"{traced.name} does not fail on generated inputs; --arg gives values of your own")
        terminal.note(f"shrinking {case.size} operations; Ctrl-C keeps the best so far")
        small = shrink_case(case, fails, traced.name, lambda size: terminal.note(f"{size} left"))
    if options.output in (None, "-"):
        terminal.set_result(small.source, "python")
    else:
        terminal.note(f"saved {small.save(options.output, overwrite=options.force)}")
    return ExitCode.FINE
