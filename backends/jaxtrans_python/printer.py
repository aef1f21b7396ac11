"""Prints functions as jax.numpy, with their derivative rules."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from jaxtrans.dialect import Expr, Printer, Rule, array_text, call, indented, sequence
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Checkpoint, Constant, CustomJvp, CustomVjp, DType, Function, Global, NoDerivative, Value
from jaxtrans_python import arrays, control, elementwise, linalg, parallel, settings
from jaxtrans_templates import TEMPLATES

_LARGEST_LOCAL_CONSTANT = 16
_LONGEST_LOCAL_ROW = 8
_LONGEST_INLINED_CONSTANT = 50


class JaxPrinter(Printer):
    module_name = "jnp"
    helper_folders = (TEMPLATES / "python_helpers",)
    requirement = """\
if jax.__version_info__ < (0, 10, 2):
    raise ImportError("this file needs JAX 0.10.2 or later")"""
    rules: ClassVar[Mapping[str, Rule]] = {
        **shared.RULES,
        **elementwise.RULES,
        **arrays.RULES,
        **control.RULES,
        **linalg.RULES,
        **parallel.RULES,
    }
    # It is printed as the gradient of pooling, and only floats have one.
    conditions: ClassVar = {"select_and_scatter_add": lambda op: op.output.dtype.kind == "float"}

    def dtype(self, dtype: DType) -> str:
        if dtype.kind == "key":
            return f'jax.random.key(0, impl="{dtype.name}").dtype'
        return "jax.dtypes.float0" if dtype.kind == "float0" else f"jnp.{dtype.name}"

    def expr(self, value: Value) -> Expr:
        return (
            Expr("np.zeros((), jax.dtypes.float0)")
            if value.dtype.kind == "float0" and not value.shape
            else super().expr(value)
        )

    def array_constant(self, constant: Global) -> Expr:
        """Arrays are made inside the function: at import, x64 may be off and the device not yet chosen."""
        is_small = isinstance(constant, Constant) and constant.array.size <= _LARGEST_LOCAL_CONSTANT
        if is_small and constant.array.shape[-1] <= _LONGEST_LOCAL_ROW:
            expr = call("jnp.array", array_text(constant.array, constant.dtype, "jnp"), self.dtype(constant.dtype))
        else:
            expr = call("jnp.asarray", super().array_constant(constant))
        if self.uses[constant] == 1 and len(expr.text) <= _LONGEST_INLINED_CONSTANT and not constant.name:
            return expr
        # The open block may already use any name that its own namer would allow.
        name = self.outermost.namer.reserve(self.block.namer.fresh(constant.name or "table"))
        self.outermost.statements.append(f"{name} = {expr}")
        return Expr(name)

    def weights_tree(self, stored: Expr) -> Expr:
        return call("jax.tree.map", "jnp.asarray", stored)

    def main_decorators(self) -> list[str]:
        return settings.decorators(self.file.module, self.function)

    def main_start(self, parameters: Sequence[str]) -> list[str]:
        return ["_require_x64()"] if settings.has_64_bit_interface(self.file.module) else []

    def definition(self, name: str) -> str:
        functions, names = self.file.module.functions, self.file.function_names
        # JAX may trace a derivative rule long after the main function has returned.
        pinned = "".join(f"{line}\n" for line in self.main_decorators()) if self._is_rule() else ""
        for key, owner in functions.items():
            match owner.derivative:
                case CustomJvp(rule) if functions[rule] is self.function:
                    return f"@{names[key]}.defjvp\n{pinned}{self._jvp_rule(name, owner)}"
                case CustomVjp(forward, _) if functions[forward] is self.function:
                    return pinned + self._forward_rule(name, owner)
                case CustomVjp(forward, backward) if functions[backward] is self.function:
                    return (
                        f"{pinned}{self._backward_rule(name, owner)}\n\n\n{names[key]}.defvjp({names[forward]}, {name})"
                    )
        return _decorator(self.function) + super().definition(name)

    def _is_rule(self) -> bool:
        functions = self.file.module.functions
        rules = (key for owner in functions.values() if owner.derivative for key in owner.derivative.functions)
        return any(functions[key] is self.function for key in rules)

    def _unpack(self, hint: str, values: Sequence[Value | None], value_hint: str, is_tuple: bool = True) -> str:
        """A parameter that holds `values`; None stands for an entry that the rule has no use for."""
        if not is_tuple and values[0] is not None:
            return self.name(values[0], value_hint)
        name = self.block.namer.fresh(hint)
        targets = [self.name(value, value_hint) if value and self.uses[value] else "_" for value in values]
        if set(targets) - {"_"}:
            self.write(f"{', '.join(targets)}{',' if len(targets) == 1 else ''} = {name}")
        return name

    def _rule(self, name: str, parameters: Sequence[str], result: str) -> str:
        self.write(f"return {result}")
        return indented(f"def {name}({', '.join(parameters)}):", self.finish(self.block))

    def _jvp_rule(self, name: str, owner: Function) -> str:
        body, inputs, outputs = self.function.body, owner.body.params, owner.body.results
        primals = self._unpack("primals", body.params[: len(inputs)], "x")
        tangents = self._unpack("tangents", _spread(body.params[len(inputs) :], inputs), "x_dot")
        self.print_ops()
        results = [
            self.expr(tangent) if tangent else call("np.zeros", self.shape(output.shape), "jax.dtypes.float0")
            for tangent, output in zip(_spread(body.results[len(outputs) :], outputs), outputs)
        ]
        values = self.exprs_of(body.results[: len(outputs)])
        return self._rule(name, [primals, tangents], f"{_packed(values)}, {_packed(results)}")

    def _forward_rule(self, name: str, owner: Function) -> str:
        body, count = self.function.body, len(owner.body.results)
        parameters = [self.name(param, "x") for param in body.params]
        self.print_ops()
        results = self.exprs_of(body.results)
        return self._rule(name, parameters, f"{_packed(results[:count])}, {sequence(results[count:])}")

    def _backward_rule(self, name: str, owner: Function) -> str:
        body, outputs = self.function.body, owner.body.results
        count = len(body.params) - sum(output.dtype.is_inexact for output in outputs)
        residuals = self._unpack("residuals", body.params[:count], "residual")
        cotangents = self._unpack("cotangents", _spread(body.params[count:], outputs), "cotangent", len(outputs) > 1)
        self.print_ops()
        results = [value and self.expr(value) for value in _spread(body.results, owner.body.params)]
        return self._rule(name, [residuals, cotangents], sequence(results))


def _spread(derivatives: Sequence[Value], values: Sequence[Value]) -> list[Value | None]:
    """One entry for each of `values`, of which only the inexact ones have derivatives."""
    remaining = iter(derivatives)
    return [next(remaining) if value.dtype.is_inexact else None for value in values]


def _packed(exprs: list[Expr]) -> str:
    return exprs[0].text if len(exprs) == 1 else sequence(exprs)


def _decorator(function: Function) -> str:
    match function.derivative:
        case CustomJvp():
            return "@jax.custom_jvp\n"
        case CustomVjp():
            return "@jax.custom_vjp\n"
        case NoDerivative(message):
            return f"@_without_derivative({message!r})\n"
        case Checkpoint(None, True):
            return "@jax.checkpoint\n"
        case Checkpoint(policy, prevent_cse):
            options = {
                "policy": policy and f"jax.checkpoint_policies.{policy}",
                "prevent_cse": None if prevent_cse else "False",
            }
            return f"@{call('functools.partial', 'jax.checkpoint', **options)}\n"
    return ""
