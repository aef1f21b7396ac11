"""Makes parameters of the weights that a function closes over. As constants, zeros and ones would be folded away."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.errors import UnsupportedError
from jaxtrans.frontend.arguments import identifiers
from jaxtrans.frontend.names.closures import ClosedOver
from jaxtrans.frontend.names.programs import leaf_name
from jaxtrans.ir import Builder, Function, Module, Op, Parameter, Region, Type, Value, Weight


class LiftedWeights:
    """The float arrays that a function can reach, and uses as they are. Those that it makes itself stay constants."""

    def __init__(self, closed_over: ClosedOver) -> None:
        self._closed_over = closed_over
        self._parameters: dict[tuple[object, ...], Value] = {}
        self._constants: dict[Value, Weight] = {}

    def parameter_for(self, array: Any, type_: Type) -> Value | None:
        """The value that stands for `array`, if it is a weight."""
        if type_.dtype.kind != "float" or not type_.shape:
            return None
        if not (paths := self._closed_over.paths_of(np.asarray(array))):
            return None
        if len(paths) > 1:
            names = " and ".join(".".join(map(str, path)) for path in paths[:2])
            raise UnsupportedError(f"the weights {names} cannot be told apart; make them JAX arrays with jnp.asarray")
        (path,) = paths
        if path not in self._parameters:
            value = self._parameters[path] = Value(type_, leaf_name(str(path[0]), path[1:]))
            words = ("_".join(re.findall(r"\w+", str(key))) or "key" for key in path)
            keys = tuple(int(word) if word.isdecimal() else word for word in words)
            self._constants[value] = Weight(np.array(array, type_.dtype.numpy, order="C"), keys)
        value = self._parameters[path]
        if value.type != type_:
            raise UnsupportedError(
                f"the weight {value.name} is used as {value.type} and as {type_}; make it a JAX array"
            )
        return value

    def lifted(self, module: Module) -> Module:
        """`module` with the tree of weights as its last parameter, from where they are passed to its functions."""
        passed: dict[str, Sequence[Value]] = {}

        def pass_weights(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
            weights = passed.get(op.attrs.function) if op.name == "call" else None
            return b.add(replace(op, inputs=(*op.inputs, *weights))) if weights else None

        def taking(function: Function, body: Region, weights: Sequence[Value]) -> Function:
            return replace(function, body=Builder().copy(Region((*body.params, *weights), body.ops, body.results)))

        functions = {}
        rules = {key for f in module.functions.values() if f.derivative for key in f.derivative.functions}
        for key, function in module.functions.items():
            body = Builder().copy(function.body, pass_weights)
            if body.captures and (function.derivative or key in rules):
                raise UnsupportedError(f"{function.name} has a custom derivative, and closes over a weight; pass it in")
            passed[key], functions[key] = body.captures, taking(function, body, body.captures)
        body, tree = Builder().copy(module.main.body, pass_weights), dict[Any, Any]()
        weights = dict(sorted(self._constants.items(), key=lambda pair: pair[1].key.split("/")))
        for position, constant in enumerate(weights.values(), len(body.params)):
            node, (*parents, last) = tree, constant.key.split("/")
            for word in parents:
                node = node.setdefault(word, {}) if isinstance(node, dict) else node
            if not isinstance(node, dict) or node.setdefault(last, position) != position:
                raise UnsupportedError(f"two weights are called {'.'.join([*parents, last])}; rename one")
        parameters = module.signature.parameters
        name = identifiers([*(parameter.name for parameter in parameters), "weights"])[-1]
        signature = replace(module.signature, parameters=(*parameters, Parameter(name, tree)))
        main = taking(module.main, body, list(weights))
        return replace(module, main=main, signature=signature, functions=functions, weights=tuple(weights.values()))
