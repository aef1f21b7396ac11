"""Prints the main function, which takes and returns the user's trees."""

import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans.emit.python import guards, mpi
from jaxtrans.emit.python.expressions import Expr, sequence
from jaxtrans.emit.python.printer import Printer, indented

_WIDTH = 80


def main_definition(p: Printer) -> str:
    """The text of the main function."""
    module, trees = p.file.module, p.file.trees
    names = [p.block.namer.fresh(holder.name) for holder in trees.parameters]
    if module.ranks:
        p.block.namer.reserve(module.ranks.parameter)
    documentation = receive_arguments(p, names, trees.result)
    p.print_ops()
    result = p.packed(trees.result)
    is_bare = isinstance(trees.result, tuple) and len(trees.result) > 1 and result.startswith("(")
    p.write(f"return {result[1:-1] if is_bare else result}")
    statements, above = p.finish(p.block), p.main_decorators()
    if ranks := module.ranks:
        names.append(f"{ranks.parameter}=MPI.COMM_WORLD")
        statements, above = mpi.guarded(ranks, statements), [mpi.ON_IMPORT, *above]
    return "\n".join([*above, indented(f"def {module.main.name}({', '.join(names)}):", [documentation, *statements])])


def receive_arguments(p: Printer, names: Sequence[str], result: Any) -> str:
    """Converts and checks the first parameters, which have these `names`. Gives the docstring."""
    holders = dict(zip(names, p.file.trees.parameters))
    p.block.statements += p.main_start(names)
    tables = guards.check_arguments(p, holders)
    for holder in p.file.trees.weights:
        p.write(f"{p.target([holder])} = {p.weights_tree(Expr(f'WEIGHTS[{holder.name!r}]'))}")

    def described(tree: Any) -> str:
        return tables.name_of(tree) or guards.tree_text(tree, lambda x: str(x.type))

    return _docstring(
        [f"{name}: {described(holder.tree)}" for name, holder in holders.items()],
        _abridged(result, described),
        p.file.module.notes,
    )


def _abridged(tree: Any, described: Callable[[Any], str]) -> str:
    """A result often has trees like those of the arguments."""
    parts = [described(part) for part in tree] if isinstance(tree, tuple) else []
    return min(described(tree), sequence(parts), key=len) if parts else described(tree)


def _docstring(given: list[str], result: str, notes: Sequence[str]) -> str:
    text = f"{', '.join(given) or '()'} -> {result}"
    if len(text) > _WIDTH or notes:
        wrapped = [
            textwrap.fill(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
            for line in (*given, f"-> {result}")
        ]
        text = "\n".join([*wrapped, *(["", *notes] if notes else []), ""])
    return '"""' + text.replace("\\", "\\\\").replace('"', '\\"') + '"""'
