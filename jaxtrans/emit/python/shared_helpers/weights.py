"""What is copied into Python output that has a weights file."""

import json

import numpy as np


def _expanded(pattern):
    """The names w0, w1 and w2, for the pattern w{0..2}."""
    prefix, _, rest = pattern.partition("{")
    if not rest:
        return [pattern]
    numbers, suffix = rest.split("}")
    first, last = map(int, numbers.split(".."))
    return [f"{prefix}{k}{suffix}" for k in range(first, last + 1)]


def _read_weights(path, types, dtypes):
    """From a safetensors file, or from the shared one that it names."""
    with open(path, "rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > path.stat().st_size or file.peek(1)[:1] != b"{":
            raise ValueError(f"{path} is truncated, or is not a safetensors file")
        header, arrays = json.loads(file.read(start - 8)), {}
        shared = header.get("__metadata__", {}).get("weights_file")
        if shared:
            return _read_weights(path.with_name(shared), types, dtypes)
        wanted = {name: types[key] for key in types for name in _expanded(key)}
        for name, type_ in wanted.items():
            entry = header.get(name, {})
            if f"{entry.get('dtype')}{entry.get('shape')}" != type_:
                raise ValueError(f"{path} is another model's: it has no {type_} called {name}")
            arrays[name] = np.empty(entry["shape"], dtypes[entry["dtype"]])
            first, end = entry["data_offsets"]
            file.seek(start + first)
            if not file.readinto(arrays[name]) == end - first == arrays[name].nbytes:
                raise ValueError(f"{path} is truncated or damaged")
    return arrays


def _nested(arrays):
    """Dicts within dicts, from names such as "layers/0/bias"."""
    tree = {}
    for name, array in arrays.items():
        node, keys = tree, [int(k) if k.isdecimal() else k for k in name.split("/")]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = array
    return tree
