"""A pass of your own: it turns a chain of invertible functions into its inverse.

Run `python examples/invert_chain.py [TARGET]`.
"""

import sys
from dataclasses import replace

import jax.numpy as jnp

import jaxtrans
from jaxtrans.ir import Builder, Constant, Module, Op, Parameter, Signature, Value

PAIRS = [("exp", "log"), ("expm1", "log1p"), ("tanh", "atanh"), ("sinh", "asinh"), ("erf", "erf_inv"), ("neg", "neg")]
INVERSES = dict(PAIRS) | {second: first for first, second in PAIRS}
OPPOSITES = {"add": "sub", "sub": "add", "mul": "div", "div": "mul"}


def undo(builder: Builder, op: Op, y: Value) -> Value:
    """The input for which `op` gives `y`."""
    match op.name, op.inputs:
        case name, [_] if name in INVERSES:
            return builder.elementwise(INVERSES[name], y)
        case ("sub" | "div") as name, [Constant() as constant, _]:
            return builder.elementwise(name, constant, y)
        case name, [Constant() as constant, _] | [_, Constant() as constant] if name in OPPOSITES:
            return builder.elementwise(OPPOSITES[name], y, constant)
    raise jaxtrans.UnsupportedError(f"{op.span}: cannot invert {op.name}")


def invert(module: Module) -> Module:
    """Undoes the ops from last to first. There is no dead code, so ops with one variable input form a chain."""
    body, builder = module.main.body, Builder()
    if len(body.params) != 1 or [value.type for value in body.results] != [body.params[0].type] or not body.ops:
        raise jaxtrans.UnsupportedError("can only invert a function from one array to another of its type")

    def build(y: Value) -> list[Value]:
        for op in reversed(body.ops):
            builder.span = op.span
            y = undo(builder, op, y)
        return [y]

    inverse = builder.region([Value(body.results[0].type, "y")], build)
    return replace(module, main=replace(module.main, body=inverse), signature=Signature((Parameter("y", 0),), 0))


def squash(x):
    return jnp.exp(jnp.tanh(x))


if __name__ == "__main__":
    target = sys.argv[1] if len(sys.argv) > 1 else "python"
    program = jaxtrans.transpile(squash, 1.0, target=target, name="unsquash", passes=[invert])
    print(program.source)
    print(f"unsquash(squash(0.5)) = {program(squash(0.5)):.4f}")
    print(program.check(squash(0.5)))
