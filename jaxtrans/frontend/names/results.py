"""Names a program's results for what they are: by their keys, or by the transformation that made them."""

from collections.abc import Sequence
from typing import Any

from jaxtrans.frontend.names.programs import leaf_name, outermost_transformation, transformations
from jaxtrans.ir import Parameter, Tree, leaf_paths

PART_NAMES = "__jaxtrans_results__"
"""The attribute in which a function may name the parts of the tuple that it returns."""


def result_names(function: object, parameters: Sequence[Parameter], result: Tree) -> dict[int, str]:
    """By the position of a leaf."""
    while outermost_transformation(function)[0] == "vmap":
        function = function.__wrapped__  # type: ignore[attr-defined]
    kind, given = outermost_transformation(function)
    if isinstance(result, tuple) and (parts := _part_names(function)):
        return {k: name for root, part in zip(parts, result) for k, name in _under(root, part).items()}
    if kind == "value_and_grad" and isinstance(result, tuple):
        return _with_aux(_under("value", _main(result[0], given)), result[0]) | _gradient(result[1], parameters, given)
    if kind == "grad":
        return _with_aux(_gradient(_main(result, given), parameters, given), result)
    if kind == "jacobian":
        is_second = transformations(function)[:2] == ["jacobian", "jacobian"]
        return _with_aux(_under("hessian" if is_second else "jacobian", _main(result, given)), result)
    return _by_keys(result)


def _part_names(function: object) -> Sequence[str]:
    names: Sequence[str] = getattr(function, PART_NAMES, ())
    return names or (_part_names(function.__wrapped__) if hasattr(function, "__wrapped__") else ())


def _main(result: Tree, given: dict[str, Any]) -> Tree:
    return result[0] if given.get("has_aux") and isinstance(result, tuple) else result


def _with_aux(names: dict[int, str], whole: Tree) -> dict[int, str]:
    return _by_keys(whole) | names


def _by_keys(tree: Tree) -> dict[int, str]:
    return {k: leaf_name("", path) for k, path in leaf_paths(tree) if any(isinstance(key, str) for key in path)}


def _under(root: str, tree: Tree) -> dict[int, str]:
    return {k: "_".join([root, *map(str, path)]) for k, path in leaf_paths(tree)}


def _gradient(tree: Tree, parameters: Sequence[Parameter], given: dict[str, Any]) -> dict[int, str]:
    numbers = given.get("argnums", 0)
    pairs = zip(numbers, tree) if isinstance(numbers, Sequence) and isinstance(tree, tuple) else [(numbers, tree)]
    return {
        k: f"d_{leaf_name(parameters[number].name, path)}"
        for number, part in pairs
        if number in range(len(parameters))
        for k, path in leaf_paths(part)
    }
