"""Functions on nested dicts, lists and tuples that are copied into Python output when it uses them."""


def _tree_map(function, tree, *others):
    """Like jax.tree.map."""
    if isinstance(tree, dict):
        return {k: _tree_map(function, *(t[k] for t in (tree, *others))) for k in tree}
    if isinstance(tree, (list, tuple)):
        return type(tree)(_tree_map(function, *parts) for parts in zip(tree, *others))
    return None if tree is None else function(tree, *others)


def _leaves(tree):
    found = []
    _tree_map(found.append, tree)
    return found


def _like(tree, leaves):
    """The containers of `tree` around other leaves."""
    remaining = iter(leaves)
    return _tree_map(lambda _: next(remaining), tree)
