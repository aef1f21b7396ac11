"""The example quadrotor's sparse derivatives beside CasADi's generated C, with the same flags, on one thread.

Run it as `python benchmarks/solver_derivatives.py`. CasADi gets scalar code for one stage, mapped over the horizon.
"""

import runpy
import subprocess
import tempfile
from pathlib import Path

import casadi
import jax
import numpy as np

import jaxtrans

QUADROTOR = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "quadrotor_ipopt.py"))
FLAGS = "-O3 -march=native -fno-math-errno -fno-trapping-math -fopenmp-simd -shared -fPIC".split()
STATES, WIDTH, advance = QUADROTOR["STATES"], len(QUADROTOR["HOVER"]), QUADROTOR["advance"]
DRIVER = """#include <stdio.h>
#include <time.h>
int NAME(const double**, double**, long long*, double*, int);
static double first[1000], second[1000], entries[100000], work[1000000];
static long long integers[1000];
int main() {
  const double* inputs[16] = {first, second};
  double* outputs[16] = {entries};
  for (int k = 0; k < 1000; ++k) first[k] = second[k] = 0.5 + 0.001 * k;
  const clock_t start = clock();
  for (int call = 0; call < 5000; ++call) NAME(inputs, outputs, integers, work, 0);
  printf("%ld", (long)(clock() - start));
}"""


def loaded(compiler, source, name, args):
    """The sorted sizes of the entries, and a function that gives the time of many calls from C."""
    subprocess.run([compiler, *FLAGS, source, "-o", library := f"{source}.so"], check=True)
    command = ["gcc", "-O2", f"-DNAME={name}", "-xc", "-", "-xnone", library, "-lm", "-o", driver := f"{source}.run"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    function = casadi.external(name, library)
    entries = function(*(casadi.reshape(x, function.size_in(k)) for k, x in enumerate(args))).nonzeros()
    return np.sort(np.abs(entries)), lambda: int(subprocess.check_output(driver))


def theirs(kind, stages, folder, args):
    stage, multipliers = casadi.SX.sym("stage", WIDTH), casadi.SX.sym("multipliers", STATES)
    step = advance(stage, casadi.vcat)
    lower = casadi.tril(casadi.hessian(casadi.dot(multipliers, step), stage)[0])
    entries = casadi.jacobian(step, stage) if kind == "jacobian" else lower
    function = casadi.Function("stage", [stage, multipliers], [entries], {"cse": True}).map(stages)
    generator = casadi.CodeGenerator("theirs.c")
    generator.add(function)
    return loaded("gcc", generator.generate(f"{folder}/"), function.name(), args)


def ours(kind, folder, args):
    def steps(plan, _):
        return jax.vmap(advance)(plan.reshape(-1, WIDTH)).ravel()

    if kind == "jacobian":
        function = jaxtrans.sparse.jacobian(steps, *args)
    else:
        function = jaxtrans.sparse.hessian(lambda plan, weights: weights @ steps(plan, None), *args, lower=True)
    program = jaxtrans.transpile(function, *args, target="cpp", name="ours", options={"casadi": True})
    return loaded("g++", program.save(Path(folder, "ours.cpp")), "ours", args)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for stages, kind in ((stages, kind) for stages in (1, 32) for kind in ("jacobian", "hessian")):
        args = [np.random.default_rng(size).normal(size=stages * size) for size in (WIDTH, STATES)]
        with tempfile.TemporaryDirectory() as folder:
            (want, rival), (got, own) = theirs(kind, stages, folder, args), ours(kind, folder, args)
            rival_ticks, own_ticks = np.min([(rival(), own()) for _ in range(25)], axis=0)
        np.testing.assert_allclose(got[got > 1e-12], want[want > 1e-12], rtol=1e-8)
        print(f"{kind} of {stages} stages: {rival_ticks / own_ticks:.2f}x as fast as CasADi")
