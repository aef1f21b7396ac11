"""Runs emitted code and the original on the same inputs, and reports."""

import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxtrans.check import factorizations
from jaxtrans.check.accuracy import find_excess
from jaxtrans.check.comparison import Comparison, Mask, Tolerance
from jaxtrans.check.deadline import NoAnswerError
from jaxtrans.check.inputs import Input, generate
from jaxtrans.check.reference import Arrays, Reference
from jaxtrans.check.repairs import Judge
from jaxtrans.check.report import Report
from jaxtrans.check.results import WrongResultError, result_array, result_leaves
from jaxtrans.check.streams import stdout_sent_to
from jaxtrans.driver.pipeline import Emitted, Transformed
from jaxtrans.errors import ArgumentError, BuildError, TranspileError
from jaxtrans.frontend.user_errors import explain
from jaxtrans.precision.rounding import SEEDS, Disturbance
from jaxtrans.runtime.leaves import Converter, as_numpy, typed

# A slow program gets fewer inputs: once this many have proven something, the check stops after so many seconds.
_ENOUGH_INPUTS = 3
_ENOUGH_SECONDS = 10.0
_MOST_ENDLESS_SECONDS = 5.0

Run: TypeAlias = Callable[[Sequence[Any]], Any]


def check(
    emitted: Emitted,
    run: Run,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tolerance: Tolerance,
    seed: int,
    *,
    edited: bool,
    kind: type["Checker"],
    unedited: Run | None = None,
) -> Report:
    """Compares what `run` gives with the reference: on the given arguments, or else on generated ones.

    Given the `unedited` program, an edit is also held to the accuracy that it and JAX have.
    """
    if not all(value is None or value >= 0 for value in (tolerance.rtol, tolerance.atol)):
        raise TranspileError("rtol and atol must not be negative")
    program = emitted.program
    with program.trace.settings.applied(), quietly(program):
        checker = kind(emitted, run, tolerance, edited=edited, unedited=unedited)
        if args or kwargs:
            arrays = _reference_form(program, program.trace.arguments.flatten(args, kwargs))
            return checker.run([Input("the given arguments", arrays, is_generated=False)], are_trusted=True)
        return checker.run(inputs_of(program, seed), are_trusted=False)


def non_finite_input(program: Transformed) -> Input | None:
    """The first generated input for which the original gives NaN or inf."""
    with program.trace.settings.applied(), quietly(program):
        runs = _runs(Reference(program), inputs_of(program, 0))
        return next((given for given, results in runs if not are_finite(results)), None)


def are_finite(results: Arrays) -> bool:
    """Whether no element is NaN or inf."""
    return all(x.dtype == jax.dtypes.float0 or np.isfinite(x).all() for x in results)


def _ends(reference: Reference, given: Input) -> bool:
    return reference.loops.iterations(given.arrays, patient=not given.is_generated) is not None


def _runs(reference: Reference, inputs: Iterable[Input]) -> Iterator[tuple[Input, Arrays]]:
    for given in inputs:
        if _ends(reference, given):
            try:
                results = reference.jitted(given.arrays)
            except Exception:
                continue
            yield given, results


def inputs_of(program: Transformed, seed: int) -> Iterator[Input]:
    """The examples, and then generated inputs."""
    trace = program.trace
    examples = []
    for example, value in zip(trace.examples, program.reference_module.main.body.params):
        try:
            (array,) = Converter([value.type], [""], for_jax=False)([example])
        except (ArgumentError, RuntimeError):  # There is none, a pass changed its type, or it has been donated.
            array = None
        examples.append(None if array is None else typed(array, value.dtype))
    return generate(program.reference_module, examples, trace.constraints, seed)


def _reference_form(program: Transformed, leaves: Sequence[Any]) -> list[Any]:
    types, trace = [value.type for value in program.reference_module.main.body.params], program.trace
    arrays = Converter(types, trace.arguments.labels, trace.constraints, for_jax=False)(leaves)
    return [typed(array, type_.dtype) for array, type_ in zip(arrays, types)]


@contextlib.contextmanager
def quietly(program: Transformed) -> Iterator[None]:
    """Hides what the program prints, and JAX's log of each run-time check that fails."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    prints = any(op.name == "print" for op in program.module.walk())
    logger = logging.getLogger("jax._src.callback")
    logger.addFilter(drop)
    try:
        with (
            open(os.devnull, "w", encoding="utf-8") as sink,
            contextlib.redirect_stdout(sink),
            np.errstate(all="ignore"),
            stdout_sent_to(sink.fileno()) if prints else contextlib.nullcontext(),
        ):
            yield
            with contextlib.suppress(Exception):
                jax.effects_barrier()
    finally:
        logger.removeFilter(drop)


class Checker:
    """One check."""

    def __init__(self, emitted: Emitted, run: Run, tolerance: Tolerance, *, edited: bool, unedited: Run | None) -> None:
        self._unedited = unedited
        self._program, self._run, self._tolerance = emitted.program, run, tolerance
        self._result_tree = emitted.lowered.signature.result
        self._is_jax = emitted.backend.traces_jax
        self._edited, self._allows_repairs = edited, edited or bool(emitted.program.rewrites)
        self._judge = Judge(emitted.program, edited=edited)
        self._reference = Reference(emitted.program, None if self._is_jax else emitted.build_alike)
        self._subject = "the program as your passes rewrote it" if self._program.has_user_passes else "JAX"
        self._compared = self._proving = self._repairs = self._undetermined = 0
        self._worst: tuple[float, str | None] = (0.0, None)
        self._most_tolerated = 0.0
        self._unproven = dict.fromkeys(self._program.trace.result.labels)
        self._skipped: Counter[str] = Counter()
        self._remarks: dict[str, str] = {}

    def run(self, inputs: Iterable[Input], *, are_trusted: bool) -> Report:
        """Stops at the first input that shows a difference. A trusted input is known to end and to be valid."""
        start, endless_seconds = None, 0.0
        for given in inputs:
            before = time.perf_counter()
            if not are_trusted and not _ends(self._reference, given):
                self._skipped["a while loop did not end in time"] += 1
                endless_seconds += 0 if start is None else time.perf_counter() - before
            elif difference := self._difference(given, are_trusted):
                return self._differs(difference, given)
            start = start or time.perf_counter()  # The first input pays for compiling.
            is_slow = time.perf_counter() - start > _ENOUGH_SECONDS or endless_seconds > _MOST_ENDLESS_SECONDS
            if is_slow and self._proving >= _ENOUGH_INPUTS:
                break
        return self._summary()

    def _differs(self, difference: str, given: Input) -> Report:
        lines = [f"differs from {self._subject}: {difference}", f"on {self._describe(given)}"]
        lines += [
            f"the program computes in {dtype.name}, which XLA rounds at other steps; if it agrees in float32, this "
            "difference is rounding"
            for dtype in sorted(self._program.module.dtypes(), key=str)
            if dtype.is_narrow_float
        ]
        return self._report("differs", lines)

    def _difference(self, given: Input, is_trusted: bool) -> str | None:
        try:
            want = self._reference.jitted(given.arrays)
        except Exception as error:
            if self._reference.can_raise:
                return self._expect_error(given)
            if is_trusted:
                raise TranspileError(f"the original fails on these arguments: {explain(error)}") from error
            self._skipped[f"the original fails ({explain(error).splitlines()[0]})"] += 1
            return None
        self._compared += 1
        try:
            got = self._leaves(self._run_emitted(self._run, given.arrays), want)
        except WrongResultError as error:
            return str(error)
        except BuildError:
            raise
        except Exception as error:
            return f"it raises {explain(error)}"
        entries = zip(self._program.trace.result.labels, got, want)
        outputs = [Comparison(*entry, self._tolerance, skips_equal=not self._allows_repairs) for entry in entries]
        if fault := self._explain(outputs, given) or self._lost_accuracy(outputs, given):
            return fault
        if self._allows_repairs and not are_finite(got):
            self._remarks.setdefault("left", f"not repaired: there is still NaN or inf on {self._describe(given)}")
        return self._record(outputs, given)

    def _leaves(self, result: Any, want: Arrays) -> Arrays:
        leaves, labels = result_leaves(result, self._result_tree), self._program.trace.result.labels
        return [result_array(leaves[position], want[position], label) for position, label in enumerate(labels)]

    def _run_emitted(self, run: Run, given: Sequence[Any]) -> Any:
        arrays = [x.copy() if self._is_jax else as_numpy(x).copy() for x in given]
        result = run(arrays)
        if self._is_jax:
            jax.block_until_ready(result)
        donated = set(self._program.module.aliases.values())
        for position, (label, before, after) in enumerate(zip(self._program.trace.arguments.labels, given, arrays)):
            if position not in donated and as_numpy(before).tobytes() != as_numpy(after).tobytes():
                raise WrongResultError(f"it changes its argument {label}")
        return result

    def _expect_error(self, given: Input) -> str | None:
        try:
            self._run_emitted(self._run, given.arrays)
        except NoAnswerError as error:
            return str(error)
        except Exception:
            self._skipped["both raise an error"] += 1
            return None
        return "it returns a result where the original raises an error"

    def _explain(self, outputs: list[Comparison], given: Input) -> str | None:
        """Tries ever more costly runs of the reference, for as long as some difference is unexplained.

        Gives the words for a repair that is wrong.
        """
        cover_up = self._accept_repairs(outputs, given) if self._allows_repairs and _is_open(outputs) else None
        if _is_open(outputs) and not cover_up:
            any(_explanations(self._reference, outputs, given.arrays))
        return cover_up

    def _lost_accuracy(self, outputs: list[Comparison], given: Input) -> str | None:
        """The words for an edit that rounding could account for, but that is much less accurate than JAX."""
        if (unedited := self._unedited) is None or _is_open(outputs):
            return None

        def run_unedited(arrays: Sequence[Any]) -> Arrays:
            return self._leaves(self._run_emitted(unedited, arrays), [output.want for output in outputs])

        excess = find_excess(self._reference, run_unedited, outputs, given.arrays)
        if excess is None or (worst := excess.output.worst(excess.elements)) is None:
            return None
        error, index = worst
        self._worst = (error, _path(excess.output, index))
        return (
            f"{_element(excess.output, index)} (error {error:.2g}); it is {excess.truth[index]:.6g} in float64, "
            f"and rounding takes JAX no more than {excess.usual_error[index]:.2g} from that"
        )

    def _accept_repairs(self, outputs: list[Comparison], given: Input) -> str | None:
        precise, where = self._reference.in_double_precision(given.arrays), self._describe(given)
        for position, output in enumerate(outputs):
            output.accept_repairs(precise[position] if precise else None)
        for output, verdict in zip(outputs, self._judge.verdicts(outputs, given.arrays, precise)):
            if (index := _first(verdict.wrong)) is not None:
                contradiction = (
                    f"{_path(output, index)} is {output.got[index]!s} where JAX gives {output.want[index]!s}, "
                    f"but {verdict.expected[index]:.6g} by {verdict.judges[index]}"
                )
                if self._edited:
                    return f"the edit hides the fault, and does not repair it: {contradiction}"
                self._remarks.setdefault("doubt", f"warning: {contradiction}, on {where}")
            for kind, among in (
                (
                    ("finite where JAX gives NaN or inf", verdict.right & ~np.isfinite(output.want)),
                    ("more accurate than JAX", verdict.right & np.isfinite(output.want)),
                )
                if verdict.right.any()
                else ()
            ):
                if (index := _first(among)) is not None:
                    example = f"{_element(output, index)} on {where}"
                    self._remarks.setdefault(
                        kind, f"repaired: {kind}, and right by {verdict.judges[index]}, as in {example}"
                    )
            if (index := _first(output.repaired & ~verdict.right & ~verdict.wrong)) is not None:
                self._remarks.setdefault(
                    "blind",
                    f"not judged: {_element(output, index)} on {where}; nothing was found to compare it with, "
                    "so any finite value would pass",
                )
        return None

    def _record(self, outputs: list[Comparison], given: Input) -> str | None:
        if wrong := _worst_of(outputs, lambda output: output.unexplained):
            self._worst, output = (wrong.error, _path(wrong.output, wrong.index)), wrong.output
            count = f"{output.unexplained.sum()} of {output.whole.size} values of {output.label} differ"
            return f"{wrong}; {count}" if wrong.index else str(wrong)
        if (worst := _worst_of(outputs, lambda output: output.agreeing)) and worst.error > self._worst[0]:
            self._worst = (worst.error, _path(worst.output, worst.index))
        tolerated = _worst_of(outputs, lambda output: output.tolerated)
        if tolerated and tolerated.error > self._most_tolerated:
            self._most_tolerated = tolerated.error
            self._remarks["rounding"] = (
                f"the most that was tolerated as rounding: {tolerated}, on {self._describe(given)}"
            )
        self._repairs += sum(int(output.repaired.sum()) for output in outputs)
        self._undetermined += sum(int(output.undetermined.sum()) for output in outputs)
        filled = [output for output in outputs if output.want.size]
        self._proving += not filled or any(output.proven.any() for output in filled)
        for output in outputs:
            if not output.want.size or output.proven.any():
                self._unproven.pop(output.label, None)
        return None

    def _summary(self) -> Report:
        notes = list(self._remarks.values())
        notes += [f"{_count(count, 'input')} left out: {reason}" for reason, count in self._skipped.items()]
        if self._undetermined:
            notes.append(f"{_count(self._undetermined, 'value')} left out: rounding alone changes them altogether")
        vague = "only NaN" + (", or values that rounding decides" if self._undetermined else "")
        if not self._proving:
            reason = f"{self._subject} gives {vague}, which proves nothing" if self._compared else "no input was usable"
            return self._report("inconclusive", [f"inconclusive: {reason}; check with other arguments", *notes])
        if idle := self._compared - self._proving:
            notes.append(f"{_count(idle, 'more input')} gave {vague}, which proves nothing")
        if self._unproven:
            notes.append(f"nothing is proven about {', '.join(self._unproven)}: every input gave {vague}")
        error, path = self._worst
        accuracy = f"the worst error is {error:.2g}, at {path}" if path else "the worst error is 0"
        return self._report(
            "agrees", [f"agrees with {self._subject} on {_count(self._proving, 'input')}; {accuracy}", *notes]
        )

    def _report(self, status: Literal["agrees", "differs", "inconclusive"], lines: list[str]) -> Report:
        return Report(status, "\n  ".join(lines), self._compared, *self._worst, self._repairs)

    def _describe(self, given: Input) -> str:
        return given.describe(self._program.trace.arguments.labels)


@dataclass(frozen=True)
class _Deviation:
    """One element's difference from JAX."""

    output: Comparison
    error: float
    index: tuple[int, ...]

    def __str__(self) -> str:
        return f"{_element(self.output, self.index)} (error {self.error:.2g})"


def _worst_of(outputs: Iterable[Comparison], among: Callable[[Comparison], Mask]) -> _Deviation | None:
    found = [_Deviation(output, *worst) for output in outputs if (worst := output.worst(among(output)))]
    return max(found, key=lambda deviation: deviation.error, default=None)


def _first(mask: Any) -> tuple[int, ...] | None:
    return tuple(np.argwhere(mask)[0]) if mask.any() else None


def _is_open(outputs: Iterable[Comparison]) -> bool:
    return any(output.unexplained.any() for output in outputs)


def _explanations(reference: Reference, outputs: list[Comparison], arrays: Sequence[Any]) -> Iterator[bool]:
    """Each step runs the reference in one more way, accepts what that accounts for, and tells if all is explained."""

    def accept(method: Callable[..., None], *runs: Arrays) -> bool:
        for entry in zip(outputs, *runs):
            method(*entry)
        return not _is_open(outputs)

    if factorizations.is_in(reference.module):
        yield accept(Comparison.rebase, reference.rebased(arrays, [output.whole for output in outputs]))
    if factorizations.has_vectors(reference.module):
        run = reference.disturbed(arrays)
        yield accept(Comparison.ignore_free_signs, run(Disturbance()), run(Disturbance(flips_signs=True)))
    if any(output.allows_for_rounding and output.unexplained.any() for output in outputs):
        for moved in reference.nearby(arrays):
            yield accept(Comparison.accept_spread, [output.want for output in outputs], moved)
        run = reference.disturbed(arrays)
        base = run(Disturbance())
        for seed in SEEDS:
            yield accept(Comparison.accept_spread, base, run(Disturbance(seed)))
        yield accept(Comparison.accept_underflow, base, run(Disturbance(lifts_underflow=True)))
    for results in reference.eager(arrays):
        yield accept(Comparison.accept_equal, results)


def _path(output: Comparison, index: tuple[int, ...]) -> str:
    return output.label + (f"[{', '.join(map(str, output.place(index)))}]" if index else "")


def _element(output: Comparison, index: tuple[int, ...]) -> str:
    return f"{_path(output, index)} is {output.got[index]!s}, not {output.want[index]!s}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
