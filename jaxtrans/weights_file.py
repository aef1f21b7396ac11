"""Reads and writes safetensors: the length of a JSON header, that header, and then the arrays with no gaps.

The library cannot read float8 into NumPy, and it copies every array that it writes.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

LINK = "weights_file"
"""The key of metadata under which a file with no arrays names the one beside it that has them."""

_CODES: Mapping[np.dtype[Any], str] = {
    np.dtype(bool): "BOOL",
    **{np.dtype(f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    np.dtype(np.complex64): "C64",
    np.dtype(ml_dtypes.bfloat16): "BF16",
    np.dtype(ml_dtypes.float8_e4m3fn): "F8_E4M3",
    np.dtype(ml_dtypes.float8_e4m3fnuz): "F8_E4M3FNUZ",
    np.dtype(ml_dtypes.float8_e5m2): "F8_E5M2",
    np.dtype(ml_dtypes.float8_e5m2fnuz): "F8_E5M2FNUZ",
    np.dtype(ml_dtypes.float8_e8m0fnu): "F8_E8M0",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_CACHE_LINE = 64
_KEY_DIGITS = 16


@dataclass(frozen=True, eq=False)
class WeightsFile:
    """The contents of a safetensors file. It refers to its arrays, so that they are copied only to the disk."""

    arrays: Mapping[str, NDArray[Any]]
    metadata: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.parts()))

    def __bytes__(self) -> bytes:
        return b"".join(self.parts())

    def parts(self) -> Iterator[bytes | memoryview]:
        """The file's bytes, in pieces. Equal contents give equal bytes."""
        arrays = {name: as_stored(self.arrays[name]) for name in sorted(self.arrays)}
        # The arrays that fill whole cache lines come first, so each starts one. All others are aligned too.
        order = sorted(arrays, key=lambda name: (arrays[name].nbytes % _CACHE_LINE != 0, -arrays[name].itemsize))
        ends = dict(zip(order, np.cumsum([arrays[name].nbytes for name in order]).tolist()))
        header: dict[str, Any] = {_METADATA: self.metadata} if self.metadata else {}
        for name, array in arrays.items():
            header[name] = {**description(array), "data_offsets": [ends[name] - array.nbytes, ends[name]]}
        text = compact_json(header).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _CACHE_LINE)
        yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
        for name in order:
            yield np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data

    @classmethod
    def read(cls, path: Path) -> "WeightsFile":
        """Maps the file into memory. Raises `ValueError` if it is damaged, or has a dtype that NumPy cannot hold."""
        try:
            with safetensors.safe_open(path, "numpy"):
                data = np.asarray(np.memmap(path, np.uint8, "r"))
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is truncated or damaged, or is not a safetensors file ({error})") from None
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
        header = json.loads(data[_LENGTH_BYTES:start].tobytes())
        metadata, arrays = header.pop(_METADATA, None) or {}, {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name!r} has the dtype {entry['dtype']}, which NumPy cannot hold")
            first, end = entry["data_offsets"]
            arrays[name] = data[start + first : start + end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        return cls(arrays, metadata)


def home_of(path: Path) -> Path:
    """The file that holds the arrays of a weights file: the one that it links to, or else itself."""
    return path.with_name(PurePath(WeightsFile.read(path).metadata.get(LINK, path.name)).name)


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    """Memory that starts at a cache line. JAX reads such an array in place."""
    room = np.empty(count + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:count]


def as_stored(array: NDArray[Any]) -> NDArray[Any]:
    """In a dtype that safetensors has: a complex128 as a pair of floats, and a rare narrow number as its byte."""
    if array.dtype in _CODES:
        return array
    return array[..., None].view(np.float64) if array.dtype == np.complex128 else array.view(np.uint8)


def description(array: NDArray[Any]) -> dict[str, Any]:
    """What a header says of the array, apart from where it lies."""
    stored = as_stored(array)
    return {"dtype": _CODES[stored.dtype], "shape": list(stored.shape)}


def compact_json(value: object) -> str:
    """As the safetensors library writes it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def constant_key(array: NDArray[Any]) -> str:
    """The name of an array that is part of a program's code. Only a file with these very elements has it."""
    digest = hashlib.sha256(compact_json(description(array)).encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"constant.{digest.hexdigest()[:_KEY_DIGITS]}"
