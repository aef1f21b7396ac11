"""How translation grows with the size of a program. Run it as `python benchmarks/scale.py [TARGET]`.

Each size runs in a process of its own. Memory is the growth of the peak resident size.
"""

import json
import resource
import subprocess
import sys
import time

SIZES = (10_000, 100_000)


def chain(equations):
    import jax.numpy as jnp

    def function(x, y):
        for step in range(equations // 4):
            bent = jnp.sin(x) * y
            x, y = bent + step, x - bent
        return x, y

    return function


def measure(target, equations):
    import jax
    import numpy as np

    import jaxtrans

    args = np.ones(8, np.float32), np.ones(8, np.float32)
    jaxtrans.transpile(chain(8), *args, target=target)
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    jaxpr = jax.make_jaxpr(chain(equations))(*args)
    traced = time.perf_counter()
    jaxtrans.transpile(jaxpr, *args, target=target)
    own, memory = time.perf_counter() - traced, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return {"equations": len(jaxpr.eqns), "tracing": traced - start, "own": own, "megabytes": memory / 1024}


def main(target="numpy"):
    runs = [json.loads(subprocess.check_output([sys.executable, __file__, target, str(size)])) for size in SIZES]
    for run in runs:
        print(
            "{equations} equations: JAX traces in {tracing:.2f} s, we add {own:.2f} s, {megabytes:.0f} MB".format(**run)
        )
    small, large = runs
    growth = (large["tracing"] + large["own"]) / (small["tracing"] + small["own"])
    memory, share = large["megabytes"] / small["megabytes"], large["own"] / large["tracing"]
    print(f"{target}: time grows {growth:.1f}x, memory {memory:.1f}x; own work is {share:.2f}x JAX's tracing")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    else:
        main(*sys.argv[1:])
