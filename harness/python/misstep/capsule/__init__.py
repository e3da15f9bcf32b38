"""The capsule: one safetensors file with a checksum. docs/formats.md has the format."""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import struct
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

TYPE_NAMES = {
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.complex64": "C64",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.int16": "I16",
    "torch.int8": "I8",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
}
_BLANK_CHECKSUM = b'"crc32":"00000000"'


def strict_json(value: Any) -> str:
    """JSON that any parser takes: non-finite numbers become "nan", "inf" and "-inf"."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(member) for key, member in item.items()}
        if isinstance(item, (list, tuple)):
            return [plain(member) for member in item]
        if isinstance(item, str):
            return item.encode(errors="backslashreplace").decode()
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value))


def write(path: str, metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes the file whole or not at all, with one tensor at a time in the host's memory."""
    fixed = {"crc32": "00000000", "misstep_capsule": "1", "producer": "python"}
    header: dict[str, Any] = {"__metadata__": {**fixed, **metadata}}
    # The widest first, so that each starts at a multiple of its element's size.
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].element_size())
    offset = 0
    for name, tensor in ordered:
        end = offset + tensor.numel() * tensor.element_size()
        kind = TYPE_NAMES[str(tensor.dtype)]
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = struct.pack("<Q", len(text)) + text

    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(start)
            checksum = zlib.crc32(start)
            for _, tensor in ordered:
                host = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
                if host.numel():
                    data = memoryview((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
            file.seek(start.index(_BLANK_CHECKSUM))
            file.write(b'"crc32":"%08x"' % checksum)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


class Capsule:
    """A capsule that `misstep` has verified, or that a rank of this run has just written."""

    def __init__(self, path: str) -> None:
        self._path = path
        with open(path, "rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            self._entries: dict[str, Any] = json.loads(file.read(length))
        self._start = 8 + length
        self.metadata: dict[str, str] = self._entries.pop("__metadata__")
        self.names = list(self._entries)

    def tensor(self, name: str) -> torch.Tensor:
        import torch

        entry = self._entries[name]
        (type_name,) = (key for key, stored in TYPE_NAMES.items() if stored == entry["dtype"])
        tensor = torch.empty(entry["shape"], dtype=getattr(torch, type_name.removeprefix("torch.")), device="cpu")
        if tensor.numel():
            with open(self._path, "rb") as file:
                file.seek(self._start + entry["data_offsets"][0])
                file.readinto((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
        return tensor
