"""Prints the ops of one function as statements, with the values that are used once written inline."""

from __future__ import annotations

import functools
import linecache
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from jaxtrans.emit.names import Namer
from jaxtrans.emit.python.constants import number_text
from jaxtrans.emit.python.expressions import Expr, Precedence, binary, call, dimension, method, named, sequence
from jaxtrans.emit.python.holders import Bundle, Holder, leaves, mapped
from jaxtrans.emit.python.packing import Packer
from jaxtrans.emit.python.scope import FileScope
from jaxtrans.emit.python.trees import Unit
from jaxtrans.errors import UnsupportedError
from jaxtrans.ir import Constant, Dim, DType, Function, Global, Op, Region, Value, dims, sizes
from jaxtrans.ir.roles import name_after_operand, role_name

Rule: TypeAlias = Callable[[Any, Op[Any]], Expr | None]
"""Given the printer: the op's value, a tuple if it has several; or None after writing statements for it."""

_LONGEST_INLINED = 56
_MOST_SEARCHED = 32
_LONGEST_PART_NAME = 24


@dataclass
class Block:
    """The statements of one region, each of which may span several lines."""

    region: Region
    namer: Namer
    statements: list[str] = field(default_factory=list)
    pending: dict[Value, Op[Any]] = field(default_factory=dict)
    """Values that will be written where they are used."""
    variables: dict[str, Value] = field(default_factory=dict)
    carries: dict[str, Value] = field(default_factory=dict)
    """What the variables of the enclosing Python loop hold now."""
    next_carries: dict[Value, str] = field(default_factory=dict)
    """Which of those each of the region's results ends up in."""
    last_mentions: dict[str, int] = field(default_factory=dict)
    """For each variable, the position of the last statement that sets or reads it."""
    last_comment: str = ""
    is_backward: bool = False


def indented(header: str, statements: Sequence[str]) -> str:
    """A compound statement."""
    return "\n".join([header, *(statements or ["pass"])]).replace("\n", "\n    ")


def _part_name(expr: Expr) -> str | None:
    """`x_at_0` for `x[0]`."""
    base, index = expr.subscripted or (expr, "")
    is_plain = base.precedence is Precedence.NAME and index.replace(", ", "", 1).isalnum() and "None" not in index
    return name if is_plain and len(name := f"{base}_at_{index}") <= _LONGEST_PART_NAME else None


class Printer:
    """Prints one function. A dialect's subclass has a table of rules, and says how dtypes and constants are written.

    docs/backends.md lists the members that are public.
    """

    module_name: ClassVar[str]
    """What the array library is imported as."""
    imports: ClassVar[Mapping[str, tuple[str, str]]] = {}
    """By the name that it binds: an import statement, and what pip installs for it. NumPy's and JAX's are known."""
    requirement: ClassVar[str] = ""
    """A statement that ends the import under a version of the library that would give other results."""
    helper_folders: ClassVar[tuple[Path, ...]] = ()
    """The functions and classes that rules may call, which are copied into the file. Their names start with `_`."""
    rules: ClassVar[Mapping[str, Rule]]
    conditions: ClassVar[Mapping[str, Callable[[Op[Any]], bool]]] = {}
    """For a rule that is right for only some ops of its name: which."""
    axis_keywords: ClassVar[tuple[str, str, str]] = ("axis", "keepdims", "axes")
    """The library's words for a reduction's axes, for keeping them, and for a Fourier transform's axes."""
    copy_method: ClassVar[str] = "copy"

    def __init__(self, file: FileScope, function: Function) -> None:
        self.file = file
        self.function = function
        self.block = Block(function.body, file.namer.child())
        self.outermost = self.block
        self.uses: Counter[Value] = Counter()
        self.exprs: dict[Value, Expr] = {}
        self._homes: dict[Value, Region] = {}
        self._shared: set[Value] = set()
        self._op: Op[Any] | None = None
        self.size_names: dict[str, str] = {}
        self.packer = Packer(
            file.trees.places, self.exprs, self.expr, lambda name: self.block.namer.is_taken(name), self.copy_method
        )
        unit = file.trees.units.get(function.body)
        self._residuals = {unit.results[k] for k in unit.residuals} if unit else set()
        self._promised: dict[Value, str] = {}
        self._only_users: dict[Value, Op[Any]] = {}
        self._count_uses(function.body)
        if function is not file.module.main:
            # Their shapes give the sizes.
            self.uses.update(param for param in function.body.params if not param.type.is_static)
        self._uses_left = self.uses.copy()
        self.loop_depth = 0
        self._has_forward_pass = not function.name.endswith("_backward")

    def _count_uses(self, region: Region) -> None:
        self._homes.update(dict.fromkeys(region.params, region))
        self._shared.update(region.captures)
        for op in region.ops:
            self.uses.update(op.inputs)
            self._only_users.update(dict.fromkeys(op.inputs, op))
            self._homes.update(dict.fromkeys(op.outputs, region))
            for inner in op.regions:
                self._count_uses(inner)
        self.uses.update(region.results)

    # What a target decides

    def dtype(self, dtype: DType) -> str:
        """The expression for a dtype."""
        return f"{self.module_name}.{dtype.name}"

    def cast(self, dtype: DType, *sources: Expr | str) -> Expr:
        """Python numbers or arguments as arrays of `dtype`; several give something to unpack."""
        spelled = self.dtype(dtype)
        return call(spelled, *sources) if len(sources) == 1 else call("map", spelled, sequence(list(sources)))

    def cast_argument(self, name: str, dtype: DType, shape: str) -> Expr:
        """An argument as an array of `dtype`. A ValueError names one of another shape, or that would lose its value."""
        if type(self).cast is not Printer.cast:
            # Only the dialect knows what its library's arrays convert to.
            return call("_shaped", repr(name), self.cast(dtype, name), shape)
        return call("_checked" if dtype.is_inexact else "_checked_exactly", repr(name), name, self.dtype(dtype), shape)

    def cast_tree(self, name: str, types: str) -> Expr:
        """The same for an argument that is a tree. `types` has (dtype, *shape) as leaves."""
        trees = (holder.tree for holder in self.file.trees.parameters if not isinstance(holder.tree, Value))
        are_inexact = all(x.dtype.is_inexact for tree in trees for _, x in leaves(tree))
        return call("_checked_tree", repr(name), name, types, check=None if are_inexact else "_checked_exactly")

    def received(self, name: str, checked: Expr) -> Expr:
        """What the main function works on, for an argument that has been converted and checked."""
        return checked

    def array_constant(self, constant: Global) -> Expr:
        """The expression for a weight, or for a constant that is not a scalar."""
        return self.file.constant(self.block.namer, constant)

    def takes_python_numbers(self, dtype: DType) -> bool:
        """Whether an array of `dtype` keeps it when it meets a Python number."""
        return True

    def is_copied(self, owner: Op[Any] | Region, place: int) -> bool:
        """Whether a loop's input or a region's result has to be a copy, since arrays are updated in place."""
        return False

    def weights_tree(self, stored: Expr) -> Expr:
        """A tree of NumPy arrays, made fit for the target's ops."""
        return stored

    def finish(self, block: Block) -> list[str]:
        """The statements of a block that is complete."""
        return block.statements

    # Reading values

    def weak(self, value: Value) -> Expr:
        """The expression for `value`, which may be a Python number."""
        if value not in self.exprs:
            assert isinstance(value, Global)
            is_number = isinstance(value, Constant) and not value.shape
            self.exprs[value] = self._number(value) if is_number else self.array_constant(value)
        self.block.pending.pop(value, None)
        return self.exprs[value]

    def expr(self, value: Value) -> Expr:
        """The expression for `value`, with its dtype."""
        expr = self.weak(value)
        return replace(self.cast(value.dtype, expr), reads=expr.reads) if expr.is_weak else expr

    def exprs_of(self, values: Iterable[Value]) -> list[Expr]:
        """`expr` of each."""
        return [self.expr(value) for value in values]

    def listed(self, values: Sequence[Value]) -> str:
        """A list of these values."""
        return self.packer.listed(values)

    def results(self, region: Region, places: Iterable[int] | None = None) -> list[Expr]:
        """A region's results, or some of them, copied where they must not share memory."""
        exprs = {k: self.expr(region.results[k]) for k in (range(len(region.results)) if places is None else places)}
        return [
            replace(method(x, self.copy_method), reads=x.reads) if self.is_copied(region, k) else x
            for k, x in exprs.items()
        ]

    def packed(self, tree: Any, exact: bool = True) -> str:
        """Some results of the open block's region, in their containers."""
        region = self.block.region
        return self.packer.text(tree, exact, {y for k, y in enumerate(region.results) if self.is_copied(region, k)})

    def returned_trees(self, unit: Unit) -> list[str]:
        """What a function returns, or a step adds to its lists."""
        return [
            self.packed(mapped(unit.results.__getitem__, each.tree), not each.is_residual) for each in unit.returned
        ]

    def operands(self, *values: Value) -> list[Expr]:
        """Values of one dtype that meet in an operation, in which one typed operand is enough."""
        exprs = [self.weak(value) for value in values]
        if not self.takes_python_numbers(values[0].dtype):
            return self.exprs_of(values)
        if all(expr.is_weak for expr in exprs):
            exprs[0] = self.expr(values[0])
        return exprs

    def variable(self, value: Value) -> Expr:
        """`expr`, for a rule that writes it more than once."""
        if value in self.block.pending:
            self._store(value)
        return self.expr(value)

    def inlined(self, value: Value, *names: str) -> Op[Any] | None:
        """The op that gives `value`, if it has one of these names and no statement, so that a rule can merge with it.

        A rule that does so calls `weak(value)`, which marks the value as written.
        """
        op = self.block.pending.get(value)
        return op if op is not None and op.name in names else None

    def is_last_use(self, value: Value) -> bool:
        """Whether `value` is a variable of this block that only the current op uses."""
        is_local = self._homes.get(value) is self.block.region and value not in self.block.pending
        return is_local and self.uses[value] == 1 and self.expr(value).precedence is Precedence.NAME

    def reads(self, values: Iterable[Value]) -> frozenset[str]:
        """The variables that the expressions for `values` read."""
        return frozenset[str]().union(*(self.exprs[value].reads for value in values if value in self.exprs))

    def dim(self, dim: Dim) -> Expr:
        """A size."""
        if not isinstance(dim, int) and not self.size_names:
            for rule in sizes.definitions([param.type for param in self.function.body.params]):
                self.size_names[rule.name] = self.measured(rule).atom
        if not self.size_names.keys() >= set(dims.variables(dim)):
            raise UnsupportedError(f"{self.function.name} needs the size {dim}, which its arguments do not determine")
        return dimension(dim, self.size_names)

    def measured(self, rule: sizes.Definition) -> Expr:
        """A symbolic size, from the shape of a parameter."""
        size = Expr(f"{self.expr(self.function.body.params[rule.leaf])}.shape[{rule.axis}]")
        size = size if rule.offset == 0 else binary(size, "-", dimension(rule.offset, self.size_names))
        return size if rule.scale == 1 else binary(size, "//", Expr(str(rule.scale)))

    def shape(self, shape: Iterable[Dim], bare: bool = False) -> str:
        """A tuple of sizes; with `bare`, one size stands for itself."""
        lengths = [self.dim(dim) for dim in shape]
        return lengths[0].text if bare and len(lengths) == 1 else sequence(lengths)

    def library(self, name: str, *arguments: Expr | str | int, **keywords: Expr | str | int | None) -> Expr:
        """A call of the array library's function."""
        return call(f"{self.module_name}.{name}", *arguments, **keywords)

    def _number(self, constant: Global) -> Expr:
        text = number_text(constant.array[()], constant.dtype, self.module_name)
        precedence = Precedence.SUM if text.endswith("j") else Precedence.UNARY if text[0] == "-" else Precedence.ATOM
        if not constant.dtype.is_integer:
            is_negative = constant.dtype.kind == "float" and constant.array < 0
            negated = self._number(Constant(-constant.array)) if is_negative else None
            return Expr(text, precedence, is_weak=True, negated=negated)
        number = int(text)
        is_small = -(2**31) <= number < 2**31
        return Expr(text, precedence, True, (number, number)) if is_small else self.cast(constant.dtype, text)

    # Writing statements

    def write(self, statement: str, mentions: Iterable[str] | None = None) -> None:
        """Adds a statement, after the comments that are due. By default it `mentions` the current op's variables."""
        block, span = self.block, self._op and self._op.span
        if mentions is None:
            mentions = self.reads(self._op.uses + self._op.outputs if self._op else ())
        block.last_mentions.update(dict.fromkeys(mentions, len(block.statements)))
        if span and span.backward and not block.is_backward and block is self.outermost and self._has_forward_pass:
            block.is_backward = True
            statement = f"\n# Backward pass\n{self._source_comment()}{statement}"
        elif self.file.source_comments:
            statement = self._source_comment() + statement
        block.statements.append(statement)

    def _source_comment(self) -> str:
        span = self._op and self._op.span
        if not (span and self.file.source_comments):
            return ""
        text = f"{os.path.basename(span.file)}:{span.line}: {linecache.getline(span.file, span.line).strip()}"
        comment = "# " + "".join(char if char.isprintable() else " " for char in text) + "\n"
        is_new, self.block.last_comment = comment != self.block.last_comment, comment
        return comment if is_new else ""

    def name(self, value: Value, hint: str | None = None) -> str:
        """Gives `value` a new variable."""
        name = self._promised.pop(value, None) or self.block.namer.fresh(value.name or hint)
        self.exprs[value] = named(name)
        self.block.variables[name] = value
        return name

    def rebind(self, name: str, value: Value) -> None:
        """Makes a variable, whose old value is dead, stand for `value`."""
        self.exprs[value] = named(name)
        for holders in (self.block.variables, self.block.carries):
            if name in holders:
                holders[name] = value

    def targets(self, values: Sequence[Value], hint: str) -> str:
        """New variables for `values`, as the left side of an assignment."""
        return ", ".join(self.name(value, hint) if self.uses[value] else "_" for value in values)

    def target(self, holders: Sequence[Holder], may_reuse: bool = False) -> str:
        """The same for values in containers."""

        def name(holder: Holder, part: Value | str) -> str:
            if isinstance(part, str):
                return self.block.namer.fresh(part)
            if self.uses[part] and may_reuse and (free := self._free_variable(part)):
                self.rebind(free, part)
                return free
            return self.targets([part], holder.name)

        texts = [self.packer.target(holder, functools.partial(name, holder)) for holder in holders]
        return texts[0][1:-1] if len(texts) == 1 and texts[0].startswith("(") else ", ".join(texts)

    def unpack(self, holder: Holder, variable: str) -> None:
        """Makes the values in a parameter readable."""
        if self.packer.is_unpacked(holder, (), holder.tree):
            self.write(f"{self.target([holder])} = {variable}")
        else:
            self.packer.bind(holder, variable)

    def flush(self) -> None:
        """Gives every pending value a statement, before something that they read may change."""
        for value in list(self.block.pending):
            self._store(value)

    def _free_variable(self, value: Value) -> str | None:
        """The loop's or the user's own name for `value`, if its last holder is dead: `x = tanh(x)` then stays so."""
        block = self.block
        name = block.next_carries.get(value) or value.name or ""
        holder = (block.carries if value in block.next_carries else block.variables).get(name)
        # A nested function may read a captured variable later than its place in the text suggests.
        if (
            holder is None
            or value in self._promised
            or self._uses_left[holder]
            or holder in self._shared
            or len(block.pending) > _MOST_SEARCHED
        ):
            return None
        return None if name in self.reads(block.pending) else name

    def _store(self, value: Value, may_reuse: bool = False, hint: str | None = None) -> None:
        op, expr = self.block.pending.pop(value), self.exprs[value]
        if name := self._free_variable(value) if may_reuse else None:
            self.rebind(name, value)
        else:
            name = self.name(value, hint or _part_name(expr) or self._named_after_operand(op) or role_name(op))
        self.exprs[value] = named(name, is_weak=expr.is_weak, limits=expr.limits)
        self.write(f"{name} = {expr}", {name, *expr.reads})

    def _named_after_operand(self, op: Op[Any]) -> str | None:
        operand = op.inputs[0] if len(op.inputs) == 1 else None
        if operand is None or operand not in self.exprs or self.exprs[operand].text != operand.name:
            return None
        return name_after_operand(op, self.exprs[operand].text)

    @contextmanager
    def inside(self, region: Region) -> Iterator[Block]:
        """Opens a block for a nested region. Bind its parameters, then call `print_ops`."""
        outer = self.block, self._op
        self.block = Block(region, self.block.namer.child())
        try:
            yield self.block
        finally:
            self.block, self._op = outer

    def print_ops(self, ops: Iterable[Op[Any]] | None = None) -> None:
        """Prints the ops of the open block's region, or some of them."""
        was_backward = False
        for op in self.block.region.ops if ops is None else ops:
            if op.span and op.span.backward and not was_backward:
                was_backward = True
                self._store_forward_results()
            self._op = op
            expr = self.rules[op.name](self, op)
            for value in (*op.inputs, *(result for inner in op.regions for result in inner.results)):
                self._uses_left[value] -= 1
            if expr is not None:
                self._bind(op, expr)

    def _store_forward_results(self) -> None:
        for value in self.block.region.results if self.block is self.outermost else ():
            if value in self.block.pending:
                value_op, expr = self.block.pending.pop(value), self.exprs[value]
                self.write(f"{self.name(value, role_name(value_op) if value.shape else 'value')} = {expr}", expr.reads)

    def _bind(self, op: Op[Any], expr: Expr) -> None:
        holders = self.file.trees.received.get(op, ())
        if len(op.outputs) > 1 and holders and any(self.uses[output] for output in op.outputs):
            self.write(f"{self.target(holders, may_reuse=True)} = {expr}")
            return
        if len(op.outputs) != 1 or not self.uses[op.outputs[0]]:
            is_used = any(self.uses[output] for output in op.outputs)
            self.write(f"{self.targets(op.outputs, role_name(op))} = {expr}" if is_used else expr.text)
            return
        (value,) = op.outputs
        self.exprs[value] = replace(expr, reads=self.reads(op.uses))
        if expr.precedence is Precedence.NAME and op.name == "dimension":
            return
        self.block.pending[value] = op
        may_have_effects = bool(op.regions) or op.name == "call"
        is_shared = self.uses[value] > 1 or value in self._shared
        is_long = len(expr.text) > _LONGEST_INLINED and self.block.region.results != op.outputs
        user = self._only_users.get(value)
        # A row of a matrix stays in its display.
        is_long &= not (expr.display and user and user.name in ("stack", "reshape"))
        # In `y = f(x); y = g(y)`, one expression will do.
        is_renamed = user and not user.regions and [y.name for y in user.outputs] == [value.name]
        is_returned = not user and self.block is self.outermost and self.function is not self.file.module.main
        is_named = value.name and (value in self._residuals or not (is_renamed or is_returned))
        if is_named or is_shared or is_long or (may_have_effects and self.file.has_effects):
            self._store(value, may_reuse=True, hint=holders[0].name if holders else None)

    def definition(self, name: str) -> str:
        """The text of a function other than the main one."""
        body, unit = self.function.body, self.file.trees.units.get(self.function.body)
        holders = unit.parameters if unit else [Holder("x", param) for param in body.params]
        names = [
            self.name(x.tree, "x") if isinstance(x.tree, Value) else self.block.namer.fresh(x.name) for x in holders
        ]
        for holder, variable in zip(holders, names):
            if not isinstance(holder.tree, Value):
                self.unpack(holder, variable)
        self.block.statements += self.function_start()
        # The backward pass unpacks the residuals in this order, and so comes by the same names.
        for holder in unit.returned if unit else ():
            own = (
                [body.results[k] for k in holder.tree if isinstance(k, int)] if isinstance(holder.tree, Bundle) else []
            )
            self._promised |= {x: self.block.namer.fresh(x.name) for x in own if x not in self.exprs}
        self.print_ops()
        results = self.returned_trees(unit) if unit else list(map(str, self.exprs_of(body.results)))
        self.write(f"return {', '.join(results) or '()'}")
        return indented(f"def {name}({', '.join(names)}):", self.finish(self.block))

    def main_decorators(self) -> list[str]:
        """The lines above the main function."""
        return []

    def main_start(self, parameters: Sequence[str]) -> list[str]:
        """The statements that start the main function, before its arguments are converted."""
        return []

    def function_start(self) -> list[str]:
        """The statements that start any other function, once its parameters can be read."""
        return []

    def file_end(self) -> list[str]:
        """The definitions that follow the main function."""
        return []
