"""The option `column_major`. An array by columns is its transpose by rows, so the program transposes at both ends."""

from dataclasses import replace

from jaxtrans import loops
from jaxtrans.ir import Builder, Module, Type, Value


def lowered_by_columns(module: Module, target: loops.Target) -> loops.Program:
    """The symbolic sizes keep their order."""
    b, body = Builder(), module.main.body

    def transposed(x: Value) -> Value:
        turned = b.transpose(x, reversed(range(len(x.shape))))
        turned.name = x.name
        return turned

    params = [Value(Type(x.shape[::-1], x.dtype), x.name) for x in body.params]
    turned = b.region(params, lambda *given: map(transposed, b.inline(body, list(map(transposed, given)))))
    program = loops.lower(replace(module, main=replace(module.main, body=turned)), target)
    return replace(program, sizes=loops.symbolic_sizes(module))
