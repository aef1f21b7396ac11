"""Options for the benchmarks. docs/benchmarks.md has the commands."""

import os

import jax

jax.config.update("jax_num_cpu_devices", max(os.cpu_count(), 4))


def pytest_addoption(parser):
    parser.addoption("--ranks", type=int, default=2, help="how many MPI ranks test_parallel.py starts")
    parser.addoption("--paper-sizes", action="store_true", help="the paper's sizes rather than quick ones")
