"""The IR as text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from jaxtrans.ir.dims import Symbolic
from jaxtrans.ir.nodes import Constant, Module, Op, Region, Value, Weight

_LARGEST_SHOWN_CONSTANT = 8


def show(module: Module) -> str:
    """The whole program, one op a line."""
    blocks = []
    for key, function in [*module.functions.items(), (module.main.name, module.main)]:
        suffix = f" with {function.derivative}" if function.derivative else ""
        blocks.append("\n".join(_Printer().region(f"function {key}", function.body, suffix)))
    return "\n\n".join(blocks) + "\n"


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._counts: Counter[str] = Counter()

    def region(self, title: str, region: Region, suffix: str = "") -> Iterator[str]:
        yield f"{title}({self._define(region.params)}){suffix}:"
        for op in region.ops:
            yield from ("  " + line for line in self._op(op))
        yield f"  return {', '.join(map(self._use, region.results))}".rstrip()

    def _op(self, op: Op[Any]) -> Iterator[str]:
        arguments = [self._use(value) for value in op.inputs]
        if op.attrs is not None:
            arguments += [f"{field.name}={_attribute(getattr(op.attrs, field.name))}" for field in fields(op.attrs)]
        outputs = f"{self._define(op.outputs)} = " if op.outputs else ""
        yield f"{outputs}{op.name}({', '.join(arguments)})"
        for region in op.regions:
            yield from ("  " + line for line in self.region("region", region))

    def _define(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self._use(value)}: {value.type}" for value in values)

    def _use(self, value: Value) -> str:
        if isinstance(value, Constant) and value.array.size <= _LARGEST_SHOWN_CONSTANT:
            return f"{value.dtype}({value.array.tolist() if value.shape else value.array})"
        if value not in self._names:
            stem = value.name if value.name and value.name.isidentifier() else ""
            count = self._counts[stem]
            self._counts[stem] += 1
            self._names[value] = f"%{stem}.{count}" if stem and count else f"%{stem or count}"
        if isinstance(value, Weight):
            return f"weight {self._names[value]}: {value.type}"
        return f"constant {self._names[value]}: {value.type}" if isinstance(value, Constant) else self._names[value]


def _attribute(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    return str(value) if isinstance(value, Symbolic) else repr(value)
