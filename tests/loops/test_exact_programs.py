"""The cpp and numpy targets against JAX, exactly, on random programs. Every tenth also runs under ASan and UBSan.

JAXTRANS_SEEDS=0:5000 makes it a long run.
"""

import itertools
import os

import jax
import numpy as np
import pytest
from support.agreement import assert_close
from support.cpp import run_sanitized, use_machine
from support.donating_programs import DonatingProgram
from support.exact_programs import ExactProgram

import jaxtrans
from jaxtrans_cpp import CppBackend

# 1798 has a residual that no op makes.
LONG_RUN = os.environ.get("JAXTRANS_SEEDS")
SEEDS = range(*map(int, LONG_RUN.split(":"))) if LONG_RUN else [*range(30), 827, 1798]
SLOW_SEEDS = () if LONG_RUN else (5, 10)
OP_BY_OP = {"xla_disable_hlo_passes": "fusion,algsimp", "xla_cpu_experimental_ynn_fusion_type": ""}
# For these seeds the reference is computed op by op, which is right but slow.
XLA_FAULTS = {
    393: "the library that JAX 0.10.2 calls for a long maximum loses NaNs",
    827: "the same",
    4332: "the simplifier ends the process at the gradient of a convolution",
}


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow) if seed in SLOW_SEEDS else seed for seed in SEEDS]
)
def test_exact_program(seed, monkeypatch, tmp_path):
    program = ExactProgram(seed)
    use_machine(program, seed, monkeypatch)
    with jax.enable_x64(program.kind.dtype == "float64"):
        function = jax.jit(program.function)
        given = [x.copy() for x in program.arguments]
        targets = [jaxtrans.transpile(function, *program.types, target=t, name="subject") for t in ("numpy", "cpp")]
        results = [emitted(*given) for emitted in targets]
        want = program.expected(function, **(OP_BY_OP if seed in XLA_FAULTS else {}))
        if seed % 10 == 0:
            results.append(run_sanitized(targets[1], given, want, tmp_path, program.sizes))
        assert_close(results, [want] * len(results), 0, 0)
        assert_close(given, program.arguments, 0)
    if seed % 50 == 0:
        jax.clear_caches()


def donating(program, target):
    function = jax.jit(program.function)
    emitted = jaxtrans.transpile(
        function, *program.types, target=target, name="subject", donate_argnums=program.donated
    )
    return emitted, program.expected(function)


def assert_only_donated_memory_is_used(program, emitted, want, wrap=lambda x: x):
    """Gives the positions of the arguments that share memory with each result."""
    given = jax.tree.map(np.copy, program.arguments)
    got = jax.tree.map(np.asarray, emitted(*jax.tree.map(wrap, given)))
    assert_close(got, want, 0, 0)
    donated, given = emitted._emitted.lowered.aliases.values(), jax.tree.leaves(given)
    for position, (before, after) in enumerate(zip(jax.tree.leaves(program.arguments), given)):
        assert position in donated or np.array_equal(before, after)
    results = jax.tree.leaves(got)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(results, 2))
    sharing = {k: position for k, y in enumerate(results) for position, x in enumerate(given) if np.shares_memory(x, y)}
    assert set(sharing.values()) <= set(donated)
    return sharing


@pytest.mark.parametrize("seed", SEEDS if LONG_RUN else range(1, 7))
def test_donating_program(seed, monkeypatch, tmp_path):
    program = DonatingProgram(seed)
    use_machine(program, seed, monkeypatch)
    monkeypatch.setattr(CppBackend, "flat_ops", 0 if seed % 3 else CppBackend.flat_ops)
    fixed = jax.tree.map(np.copy, program.arguments)
    for array in jax.tree.leaves(fixed):
        array.flags.writeable = False
    for target in ("numpy", "cpp"):
        emitted, want = donating(program, target)
        sharing = assert_only_donated_memory_is_used(program, emitted, want)
        assert_close((emitted(*fixed), fixed), (want, program.arguments), 0, 0)
    aliases = emitted._emitted.lowered.aliases
    assert sharing == aliases
    if seed % 10 == 0:
        assert_close(run_sanitized(emitted, fixed, want, tmp_path, program.sizes, aliases.items()), want, 0, 0)
    if seed % 50 == 0:
        jax.clear_caches()


@pytest.mark.torch
@pytest.mark.parametrize("seed", SEEDS if LONG_RUN else range(1, 13))
def test_donating_program_on_torch(seed):
    import torch

    program = DonatingProgram(seed)
    assert_only_donated_memory_is_used(program, *donating(program, "torch"), torch.from_numpy)
