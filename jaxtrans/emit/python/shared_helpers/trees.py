"""Functions on nested dicts, lists and tuples that are copied into Python output when it uses them."""


def _checked(tree, types, path):
    """`tree` with each leaf converted to the dtype in `types`, and checked against the shape that follows it."""
    if isinstance(types, dict):
        return {k: _checked(tree[k], types[k], f"{path}[{k!r}]") for k in types}
    if types and callable(types[0]):
        leaf, shape = types[0](tree), types[1:]
        if leaf.shape != shape and ... not in shape:
            raise ValueError(f"{path} has the shape {leaf.shape}, not {shape}")
        return leaf
    if types and len(tree) != len(types):
        raise ValueError(f"{path} has {len(tree)} items, not {len(types)}")
    parts = (_checked(tree[k], t, f"{path}[{k}]") for k, t in enumerate(types or ()))
    return tree if types is None else type(types)(parts)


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


def _nested(arrays):
    """Dicts within dicts, from names such as "layers/0/bias"."""
    tree = {}
    for name, array in arrays.items():
        node, keys = tree, [int(k) if k.isdecimal() else k for k in name.split("/")]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = array
    return tree
