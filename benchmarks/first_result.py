"""From a function to its first C++ result with an empty cache, beside `jax.jit`, on the programs of applications.py."""

import os
import statistics
import tempfile
import time

import jax
import numpy as np
from applications import APPLICATIONS

import jaxtrans


def seconds(jit, function, args):
    start = time.perf_counter()
    jax.block_until_ready(jit(function)(*args))
    return time.perf_counter() - start


def main():
    # What a machine builds only once is not counted.
    print(f"once for each machine: {seconds(jaxtrans.jit, lambda x: x @ x, [np.ones((300, 300), np.float32)]):.1f} s")
    ratios = []
    for make in APPLICATIONS:
        function, args, *_ = make()
        theirs = seconds(jax.jit, function, args)
        ours = seconds(lambda f, args=args: jaxtrans.transpile(f, *args, target="cpp"), function, args)
        ratios.append(theirs / ours)
        print(f"{make.__name__}: jax.jit {theirs:.2f} s, cpp {ours:.2f} s")
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    print(f"geometric mean {mean:.2f}x, median {median:.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["JAXTRANS_CACHE_DIR"]:
        main()
