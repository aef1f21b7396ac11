"""Removes the ops, loop carries, parameters, results and functions that nothing needs, in linear time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, TypeAlias

from jaxtrans.ir import OPS, Function, Module, Op, Region, Value

_Node: TypeAlias = Value | Op[Any] | Function
_Mask: TypeAlias = Sequence[bool]


def remove_dead_code(module: Module) -> Module:
    """`module` without what has no effect and does not reach a result."""
    return _Sweep(module, _Liveness(module).live).module()


class _Liveness:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._needs: defaultdict[_Node, list[_Node]] = defaultdict(list)
        # A call's input is needed once both the call and the parameter are.
        self._joint_needs: defaultdict[_Node, list[tuple[_Node, _Node]]] = defaultdict(list)
        self._has_effects: dict[Function, bool] = {}
        for function in (*module.functions.values(), module.main):
            self._function_effects(function)
        self.live = self._mark([module.main, *module.main.body.params, *module.main.body.results])

    def _mark(self, pending: list[_Node]) -> set[_Node]:
        live: set[_Node] = set()
        while pending:
            node = pending.pop()
            if node not in live:
                live.add(node)
                pending += self._needs.get(node, ())
                if node in self._joint_needs:
                    pending += [needed for partner, needed in self._joint_needs[node] if partner in live]
        return live

    def _function_effects(self, function: Function) -> bool:
        if function not in self._has_effects:
            self._has_effects[function] = self._link_region(function, function.body)
            for key in function.derivative.functions if function.derivative else ():
                for whole in (function, self._module.functions[key]):
                    self._needs[function] += [whole, *whole.body.params, *whole.body.results]
        return self._has_effects[function]

    def _link_region(self, owner: _Node, region: Region) -> bool:
        """Records what needs what, and tells whether the region has effects."""
        has_effects = False
        for op in region.ops:
            for output in op.outputs:
                self._needs[output].append(op)
            effects = [self._link_region(op, inner) for inner in op.regions]
            if op.name == "call":
                effects.append(self._function_effects(self._module.callee(op)))
            _LINKS.get(op.name, _Liveness._link_whole)(self, op)
            if OPS[op.name].has_effect or any(effects):
                self._needs[owner].append(op)
                has_effects = True
        return has_effects

    def _pair(self, users: Iterable[Value], needed: Iterable[Value]) -> None:
        for user, value in zip(users, needed, strict=True):
            self._needs[user].append(value)

    def _link_whole(self, op: Op[Any]) -> None:
        self._needs[op] += op.inputs
        for region in op.regions:
            self._needs[op] += region.results

    def _link_carries(self, op: Op[Any], initial: Sequence[Value], params: Sequence[Value]) -> None:
        count = len(initial)
        self._pair(op.outputs[:count], params)
        self._pair(params, initial)
        self._pair(params, op.regions[-1].results[:count])

    def _link_cond(self, op: Op[Any]) -> None:
        self._needs[op] += op.inputs
        for region in op.regions:
            self._pair(op.outputs, region.results)

    def _link_while(self, op: Op[Any]) -> None:
        test, body = op.regions
        self._needs[op] += test.results
        self._pair(test.params, body.params)
        self._link_carries(op, op.inputs, body.params)

    def _link_for(self, op: Op[Any]) -> None:
        self._needs[op] += op.inputs[:2]
        self._link_carries(op, op.inputs[2:], op.regions[0].params[1:])

    def _link_scan(self, op: Op[Any]) -> None:
        (body,), count = op.regions, op.attrs.carries
        self._link_carries(op, op.inputs[:count], body.params[:count])
        self._pair(body.params[count:], op.inputs[count:])
        self._pair(op.outputs[count:], body.results[count:])

    def _link_repeat(self, op: Op[Any]) -> None:
        (body,), count = op.regions, op.attrs.carries
        self._link_carries(op, op.inputs[:count], body.params[:count])
        for param, items in zip(body.params[count:], op.attrs.lists(op.inputs)):
            self._needs[param] += items
        for result, items in zip(body.results[count:], op.attrs.lists(op.outputs)):
            self._pair(items, [result] * len(items))

    def _link_map(self, op: Op[Any]) -> None:
        self._pair(op.regions[0].params, op.inputs)
        self._pair(op.outputs, op.regions[0].results)

    def _link_call(self, op: Op[Any]) -> None:
        callee = self._module.callee(op)
        self._needs[op].append(callee)
        self._pair(op.outputs, callee.body.results)
        for param, argument in zip(callee.body.params, op.inputs):
            self._joint_needs[op].append((param, argument))
            self._joint_needs[param].append((op, argument))


_LINKS: dict[str, Callable[[_Liveness, Op[Any]], None]] = {
    "cond": _Liveness._link_cond,
    "while": _Liveness._link_while,
    "for": _Liveness._link_for,
    "scan": _Liveness._link_scan,
    "repeat": _Liveness._link_repeat,
    "parallel_for": _Liveness._link_scan,
    "shard_map": _Liveness._link_map,
    "call": _Liveness._link_call,
}


def _kept(values: Sequence[Value], mask: _Mask | None) -> tuple[Value, ...]:
    return tuple(values) if mask is None else tuple(value for value, keep in zip(values, mask, strict=True) if keep)


class _Sweep:
    def __init__(self, module: Module, live: set[_Node]) -> None:
        self._module = module
        self._live = live
        self._functions = {key: function for key, function in module.functions.items() if function in live}
        self._results = {key: [False] * len(function.body.results) for key, function in self._functions.items()}
        for key, function in self._functions.items():
            rules = function.derivative.functions if function.derivative else ()
            for whole in (key, *rules) if rules else ():
                self._results[whole] = [True] * len(self._results[whole])
        for op in module.walk():
            if op.name == "call" and op in live:
                used = zip(self._results[op.attrs.function], self._mask(op.outputs))
                self._results[op.attrs.function] = [before or now for before, now in used]

    def module(self) -> Module:
        functions = {
            key: replace(f, body=self._region(f.body, self._mask(f.body.params), self._results[key]))
            for key, f in self._functions.items()
        }
        main = replace(self._module.main, body=self._region(self._module.main.body))
        return replace(self._module, main=main, functions=functions)

    def _mask(self, values: Iterable[Value]) -> list[bool]:
        return [value in self._live for value in values]

    def _region(self, region: Region, params: _Mask | None = None, results: _Mask | None = None) -> Region:
        ops = [self._op(op) if op.regions or op.name == "call" else op for op in region.ops if op in self._live]
        return Region(_kept(region.params, params), tuple(ops), _kept(region.results, results))

    def _op(self, op: Op[Any]) -> Op[Any]:
        attrs = op.attrs
        inputs: _Mask | None = None
        outputs: _Mask | None = None
        match op.name, op.regions:
            case "call", _:
                inputs, outputs = self._mask(self._module.callee(op).body.params), self._results[attrs.function]
                regions = []
            case "cond", branches:
                outputs = self._mask(op.outputs)
                regions = [self._region(branch, None, outputs) for branch in branches]
            case "while", (test, body):
                inputs = outputs = self._mask(body.params)
                regions = [self._region(test, inputs), self._region(body, inputs, inputs)]
            case "for", (body,):
                outputs = self._mask(body.params[1:])
                inputs = [True, True, *outputs]
                regions = [self._region(body, [True, *outputs], outputs)]
            case "shard_map", (body,):
                inputs, outputs = self._mask(body.params), self._mask(op.outputs)
                attrs = replace(attrs, in_specs=tuple(compress(attrs.in_specs, inputs)))
                attrs = replace(attrs, out_specs=tuple(compress(attrs.out_specs, outputs)))
                regions = [self._region(body, inputs, outputs)]
            case "scan" | "parallel_for", (body,):
                inputs = self._mask(body.params)
                outputs = inputs[: attrs.carries] + self._mask(op.outputs[attrs.carries :])
                attrs = replace(attrs, carries=sum(inputs[: attrs.carries]))
                regions = [self._region(body, inputs, outputs)]
            case "repeat", (body,):
                params, count = self._mask(body.params), attrs.carries
                results = params[:count] + [any(self._mask(items)) for items in attrs.lists(op.outputs)]
                inputs, outputs = (
                    mask[:count] + [keep for keep in mask[count:] for _ in range(attrs.length)]
                    for mask in (params, results)
                )
                attrs = replace(attrs, carries=sum(params[:count]))
                regions = [self._region(body, params, results)]
            case _:
                regions = [self._region(region) for region in op.regions]
        return Op(op.name, _kept(op.inputs, inputs), _kept(op.outputs, outputs), attrs, tuple(regions), op.span)
