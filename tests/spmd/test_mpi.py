"""Programs with mpi=True, on real ranks."""

import pickle
import runpy
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import ROOT
from support.mpi import assert_succeeds, needs_mpi, run_script
from support.parallel_programs import PROGRAMS, case, mesh, numbers

import jaxtrans
from jaxtrans.runtime.leaves import as_numpy
from jaxtrans.spmd.job import find_programs, part_of

EXAMPLES = ROOT / "examples"

WITHOUT_JAX = """
import importlib, pickle, sys
sys.modules["jax"] = sys.modules["jaxtrans"] = None
from mpi4py import MPI

rank = MPI.COMM_WORLD.rank
with open("calls.pickle", "rb") as file:
    calls = pickle.load(file)
results = {name: getattr(importlib.import_module(name), name)(*args[rank]) for name, args in calls.items()}
with open(f"results{rank}.pickle", "wb") as file:
    pickle.dump(results, file)
"""


def call_saved(folder, ranks, calls):
    """Each rank's results, by program, from a job that cannot import JAX."""
    (folder / "calls.pickle").write_bytes(pickle.dumps(calls))
    assert_succeeds(run_script(ranks, WITHOUT_JAX, folder))
    return [pickle.loads((folder / f"results{rank}.pickle").read_bytes()) for rank in range(ranks)]


def parts(tree, shards, rank):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([part_of(as_numpy(leaf), shard, rank) for leaf, shard in zip(leaves, shards)])


@pytest.fixture(scope="module")
def on_four_ranks(tmp_path_factory):
    folder, layouts, calls = tmp_path_factory.mktemp("ranks"), {}, {}
    for name in PROGRAMS:
        f, args, _ = case(name)
        program = jaxtrans.transpile(f, *args, target="numpy", name=name, mpi=True)
        program.save(folder)
        layouts[name] = program._emitted.lowered.ranks
        calls[name] = [parts(args, layouts[name].arguments, rank) for rank in range(4)]
    return layouts, call_saved(folder, 4, calls)


@needs_mpi
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_rank_gets_its_part_of_the_result(on_four_ranks, name):
    layouts, results = on_four_ranks
    for rank, own in enumerate(results):
        expected = parts(case(name)[2], layouts[name].results, rank)
        for got, wanted in zip(jax.tree.leaves(own[name]), jax.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def training_step(ranks):
    params = {"hidden": numbers(8, 32) / 10, "output": numbers(32) / 10}
    return runpy.run_path(EXAMPLES / "data_parallel.py")["step"], (params, numbers(ranks, 64, 8), numbers(ranks, 64))


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_data_parallel_step_needs_no_jax(tmp_path, ranks):
    step, (params, x, y) = training_step(ranks)
    jaxtrans.transpile(step, params, x, y, target="numpy", mpi=True).save(tmp_path)
    for own in call_saved(tmp_path, ranks, {"step": [(params, x[rank], y[rank]) for rank in range(ranks)]}):
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), own["step"], step(params, x, y))
    losses = run_script(ranks, (EXAMPLES / "train_on_ranks.py").read_text(), tmp_path).stdout.split()[3::4]
    assert float(losses[-1]) < float(losses[0]) / 4


@pytest.mark.slow
@needs_mpi
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_saved_project_runs_on_ranks(tmp_path):
    for ranks in (2, 4):
        step, args = training_step(ranks)
        jaxtrans.transpile(step, *args, target="cpp", name=f"step{ranks}", mpi=True).save(tmp_path)
    home = Path(find_programs("mpiexec")[0]).parent.parent
    for command in (
        ["cmake", "-B", "build", f"-DMPI_HOME={home}", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS=-Wall -Werror"],
        ["cmake", "--build", "build"],
        ["ctest", "--test-dir", "build", "--timeout", "100", "--output-on-failure"],
    ):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "0 tests failed out of 2" in result.stdout


@pytest.mark.slow
@needs_mpi
def test_cpp_makes_every_kind_of_call():
    cases = [case(name) for name in ("every_collective", "index_groups", "partly_replicated", "other_dtypes")]
    args = [args for _, args, _ in cases]

    def f(*args):
        return [function(*own) for (function, _, _), own in zip(cases, args)]

    report = jaxtrans.transpile(f, *args, target="cpp", mpi=True).check(*args)
    assert report, report


@needs_mpi
def test_the_check_notices_an_edit_that_only_shows_between_ranks(tmp_path):
    f = jax.pmap(lambda x: lax.pmax(x, "i"), "i", out_axes=None)
    program = jaxtrans.transpile(f, numbers(2, 3), target="numpy", mpi=True)
    path = program.save(tmp_path)
    path.write_text(path.read_text().replace("comm.Allreduce(", "("))
    assert "differs between ranks" in str(program.verify(path, numbers(2, 3)))


def test_the_docstring_says_what_is_a_shard():
    mapped = jax.shard_map(
        lambda x, w: (x * w, lax.psum(x, "i")), mesh=mesh(i=2), in_specs=(P(None, "i"), P()), out_specs=(P("i"), P())
    )

    def f(x, w, y):
        own, shared = mapped(x, w)
        return own, shared, jax.pmap(jnp.sin)(y).sum()

    source = jaxtrans.transpile(f, numbers(3, 4), numbers(2), numbers(2, 5), target="numpy", mpi=True).source
    for line in (
        "x: f32[3,2]",
        "y: f32[5]",
        "x: this rank's shard, cut along axis 1",
        "w: replicated",
        "y: this rank's shard, without the device axis 0",
        "result[0]: this rank's shard, cut along axis 0",
        "result[2]: replicated",
    ):
        assert line in source
    assert source.count("_allgather(comm") == 2  # The helper, and the one array that is needed whole.


def test_shards_stay_on_their_ranks_between_maps():
    f = jax.grad(lambda x: jax.pmap(lambda x: lax.psum(jnp.sin(x).sum(), "i"), "i", out_axes=None)(x))
    assert "allgather" not in jaxtrans.transpile(f, numbers(2, 3), target="numpy", mpi=True).source


def test_programs_that_cannot_be_split_are_refused():
    with pytest.raises(jaxtrans.TranspileError, match="pmap or shard_map"):
        jaxtrans.transpile(jnp.sin, 1.0, mpi=True)
    with pytest.raises(jaxtrans.UnsupportedError, match="same number of devices"):
        jaxtrans.transpile(lambda x: (jax.pmap(jnp.sin)(x), jax.pmap(jnp.sin)(x.T)), numbers(2, 3), mpi=True)


def test_without_mpi_the_source_is_emitted_and_a_call_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    for target in ("numpy", "cpp"):
        program = jaxtrans.transpile(jax.pmap(jnp.sin), numbers(2, 3), target=target, mpi=True)
        assert "MPI" in program.source
        for use in (lambda program: program(numbers(3)), lambda program: program.check()):
            with pytest.raises(jaxtrans.TranspileError, match="pip install mpi4py mpich"):
                use(program)


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "statement", "message"),
    [
        (3, "total(np.ones(3))", "needs 2 MPI ranks"),
        (2, "total(np.ones(3 + rank))", "has the shape (4,), not (3,)"),
        (2, "with contextlib.suppress(Exception): total(np.full(3, -rank))", "negative"),
        (2, "total(np.ones(3) * (1 // rank))", "ZeroDivisionError"),
    ],
)
def test_a_failing_rank_ends_the_job(tmp_path, ranks, statement, message):
    f = jax.pmap(lambda x: lax.psum(eqx.error_if(x, x[0] < 0, "negative"), "i"), "i")
    jaxtrans.transpile(f, numbers(2, 3), target="numpy", name="total", mpi=True).save(tmp_path)
    script = f"import contextlib\nfrom total import MPI, np, total\nrank = MPI.COMM_WORLD.rank\n{statement}"
    result = run_script(ranks, script, tmp_path)
    assert result.returncode != 0
    assert message in result.stderr


IN_ONE_SCRIPT = """
import equinox, jax, jaxtrans, numpy as np, pytest
from unittest import mock
from jaxtrans_cpp.building import toolchain
from mpi4py import MPI

toolchain._objects = mock.Mock(wraps=toolchain._objects)
world = MPI.COMM_WORLD
pair = world.Split(world.rank // 2)
f = jax.pmap(lambda x: x + jax.lax.psum(equinox.error_if(x, x[0] < 0, "negative"), "i"), "i")
own = np.full(3, world.rank, np.float32)
for target in ("python", "numpy", "cpp"):
    program = jaxtrans.transpile(f, np.ones((2, 3), np.float32), target=target, mpi=True)
    with pytest.raises(RuntimeError, match="needs 2 MPI ranks"):
        program(own)
    np.testing.assert_array_equal(program(own, comm=pair), own + (1 if world.rank < 2 else 5))
assert world.allreduce(toolchain._objects.call_count) == 1
print("all agree", flush=True)
world.Barrier()
program(own - 1, comm=pair)
"""


@pytest.mark.slow
@needs_mpi
def test_a_communicator_of_ones_own_and_one_build_for_all_ranks(tmp_path):
    never_built = f"-DRUN_{uuid.uuid4().hex}"
    result = run_script(4, IN_ONE_SCRIPT, tmp_path, JAX_NUM_CPU_DEVICES="2", JAXTRANS_CXXFLAGS=never_built)
    assert result.stdout.count("all agree") == 4, result.stderr[-4000:]
    assert result.returncode != 0
    assert "rank 0 failed: negative" in result.stderr
