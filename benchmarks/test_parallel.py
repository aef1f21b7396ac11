"""MPI ranks against jitted mpi4jax, and a pmap on two cores against one. It prints the ratios when it ends.

pytest benchmarks/test_parallel.py [--ranks N]
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
from report import duration

from jaxtrans.spmd.job import find_programs

WORKER = Path(__file__).with_name("parallel_worker.py")
ROUNDS = 15
# A round lasts at least this long, so that asking for it takes a negligible part of its time.
ROUND_SECONDS = 0.05


@contextlib.contextmanager
def worker(*command, **environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, **environment}, text=True, **pipes) as process:

        def run(contender, count):
            start = time.perf_counter()
            print(contender, count, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"
            return time.perf_counter() - start

        yield run


@pytest.fixture(scope="module")
def times(request):
    """By group and contender: seconds for one call, and their spread. A group's first contender is its baseline."""
    found = defaultdict(dict)
    yield found
    with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        for group, rows in found.items():
            baseline, (reference, _) = next(iter(rows.items()))
            print(f"\n\n{group}", end="")
            for name, (seconds, spread) in rows.items():
                ratio = f"{reference / seconds:.2f} times as fast as {baseline}" * (name != baseline)
                print(f"\n  {name:8} {duration(seconds):>9} ±{spread:<4.0%} {ratio}", end="")
        print()


def measure(benchmark, times, group, label, run, contender):
    run(contender, 1)  # Builds it, and checks its result.
    calls = 1
    while min(run(contender, calls) for _ in range(2)) < ROUND_SECONDS:
        calls *= 2
    benchmark.group = group
    benchmark.extra_info.update(contender=label, calls=calls)
    benchmark.pedantic(run, (contender, calls), rounds=ROUNDS)
    if benchmark.stats:
        stats = benchmark.stats.stats
        times[group][label] = stats.median / calls, stats.iqr / stats.median / 2


@pytest.fixture(scope="class", params=["allreduce", "step"])
def job(request):
    if not importlib.util.find_spec("mpi4jax"):
        pytest.skip("needs mpi4jax")
    ranks = request.config.getoption("--ranks")
    command = find_programs("mpiexec")[0], "-n", str(ranks), sys.executable, "-m", "mpi4py", WORKER, request.param
    title = {"allreduce": "allreduce of nine numbers", "step": "data-parallel step"}[request.param]
    with worker(*command, OMP_NUM_THREADS="1") as run:
        yield f"{title}, {ranks} ranks", run


class TestRanks:
    """A class, so that no rank is left spinning on a core when the next benchmark starts."""

    @pytest.mark.parametrize("contender", ["jit", "python", "numpy", "cpp"])
    def test_against_mpi4jax(self, benchmark, times, job, contender):
        group, run = job
        measure(benchmark, times, group, contender, run, contender)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system cannot confine a process to one core")
@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("target", ["numpy", "cpp"])
def test_pmap_on_cores(benchmark, times, target, cores):
    with worker(sys.executable, WORKER, "cores", str(cores)) as run:
        measure(benchmark, times, f"compute-bound pmap, {target}", f"{cores} core{'s' * (cores > 1)}", run, target)
