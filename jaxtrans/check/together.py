"""Checks a program from mpi4jax. The original communicates too, so all ranks make the same runs, in step."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from jaxtrans.check.checker import Checker
from jaxtrans.check.comparison import Comparison
from jaxtrans.check.inputs import Input
from jaxtrans.check.report import Report
from jaxtrans.spmd.job import load_mpi

_MOST_INPUTS = 4


class CheckerInStep(Checker):
    """Every rank gets the same verdict."""

    def run(self, inputs: Iterable[Input], *, are_trusted: bool) -> Report:
        world = load_mpi().COMM_WORLD
        # A rank that fails or never leaves a loop on made-up input would take the others with it.
        if self._anywhere(self._is_fragile()):
            inputs = (given for given in inputs if not given.is_generated)
        chosen = list(itertools.islice(inputs, _MOST_INPUTS))
        report = None
        for given in chosen[: min(world.allgather(len(chosen)))]:
            if (difference := self._difference(given, is_trusted=True)) and report is None:
                report = self._differs(difference, given)
        reports: list[Report] = world.allgather(self._summary() if report is None else report)
        for status in ("differs", "inconclusive"):
            for rank, report in enumerate(reports):
                if report.status == status:
                    return replace(report, message=f"on rank {rank}: {report.message}")
        return max(reports, key=lambda report: report.error)

    def _is_fragile(self) -> bool:
        return self._reference.can_raise or "while" in self._reference.ops

    def _anywhere(self, condition: bool) -> bool:
        return any(load_mpi().COMM_WORLD.allgather(condition))

    def _difference(self, given: Input, is_trusted: bool) -> str | None:
        # These runs are made whether or not this rank needs them, since another may.
        self._nearby = [] if self._anywhere(self._is_fragile()) else list(self._reference.nearby(given.arrays))
        return super()._difference(given, is_trusted)

    def _explain(self, outputs: list[Comparison], given: Input) -> str | None:
        for moved in self._nearby:
            for output, result in zip(outputs, moved):
                output.accept_spread(output.want, result)
        return None
