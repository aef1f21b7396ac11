"""What is kept of a program beside its source: enough to call it, in a pickle or in a saved program's record."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from jaxtrans.driver.pipeline import Emitted, Transformed
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.settings import Settings
from jaxtrans.frontend.tracing import Trace
from jaxtrans.ir import Function, Module, Parameter, Region, Signature, Type, Value, dims, dtype_of
from jaxtrans.ir.ranks import Ranks
from jaxtrans.ir.sizes import Constraint
from jaxtrans.ir.types import key_dtype
from jaxtrans.runtime.calling import runs_in_x64


def _outline(
    name: str, signature: Signature, arguments: Sequence[Type], results: Sequence[Type], ranks: Ranks | None
) -> Module:
    body = Region(tuple(map(Value, arguments)), (), tuple(map(Value, results)))
    return Module(Function(name, body), signature, ranks=ranks, is_outline=True)


def outline_of(module: Module) -> Module:
    """Its signature and types, without ops."""
    body = module.main.body
    types = [x.type for x in body.params], [y.type for y in body.results]
    return replace(_outline(module.main.name, module.signature, *types, module.ranks), aliases=module.aliases)


def lacks_original(*_: object) -> NoReturn:
    """Raises the error of whatever needs the function that a pickled program was made from."""
    raise TranspileError("a pickled program has its source, but not its JAX function; transpile that again")


def without_original(emitted: Emitted) -> Emitted:
    """`emitted` without the function, its jaxpr and its IR."""
    program, old = emitted.program, emitted.program.trace
    settings = Settings({**old.settings.values, "enable_x64": runs_in_x64(emitted)})
    trace = Trace(old.name, None, old.arguments, old.result, lacks_original, (), settings, constraints=old.constraints)
    module = outline_of(program.module)
    stripped = Transformed(replace(trace, origin=old.origin), module, program.rewrites, module, program.has_user_passes)
    return Emitted(stripped, emitted.backend, outline_of(emitted.lowered), replace(emitted.output, standalone=None))


def described(emitted: Emitted) -> dict[str, Any]:
    """How the source is called, as JSON. A tree is a Python literal, since its keys need not be strings."""
    module, ranks = emitted.lowered, emitted.lowered.ranks

    def types(values: Sequence[Value]) -> list[str]:
        return [repr((x.dtype.name, x.dtype.key_shape, *map(str, x.shape))) for x in values]

    return {
        "name": emitted.name,
        "parameters": [[parameter.name, repr(parameter.tree)] for parameter in module.signature.parameters],
        "result": repr(module.signature.result),
        "argument_types": types(module.main.body.params),
        "result_types": types(module.main.body.results),
        "constraints": [[c.text, str(c.difference), c.is_equality] for c in emitted.program.trace.constraints],
        "ranks": ranks and [ranks.size, ranks.rank, ranks.parameter],
        "aliases": list(module.aliases.items()),
    }


def from_description(description: Mapping[str, Any]) -> tuple[Module, list[Constraint]]:
    """The inverse of `described`."""

    def read_type(text: str) -> Type:
        name, key_shape, *shape = ast.literal_eval(text)
        dtype = key_dtype(name, key_shape) if key_shape else dtype_of([(name, "V")] if name == "float0" else name)
        return Type(tuple(map(dims.parse, shape)), dtype)

    parameters = tuple(Parameter(name, ast.literal_eval(tree)) for name, tree in description["parameters"])
    signature, ranks = Signature(parameters, ast.literal_eval(description["result"])), description["ranks"]
    arguments, results = (list(map(read_type, description[key])) for key in ("argument_types", "result_types"))
    constraints = [Constraint(text, dims.parse(size), is_equal) for text, size, is_equal in description["constraints"]]
    outline = _outline(description["name"], signature, arguments, results, ranks and Ranks(*ranks))
    return replace(outline, aliases=dict(description.get("aliases", ()))), constraints
