"""Functions that are copied into NumPy output that has large shards."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def _on_threads(function, count):
    """Runs function(0) to function(count - 1) on as many cores as there are, and stacks each of their results."""

    def run(device):
        with np.errstate(all="ignore"):  # Each thread has its own.
            return function(device)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(count, cores or 1)) as pool:
        return [np.stack(rows) for rows in zip(*pool.map(run, range(count)))]
