"""Reads checkpoint files in every format that PyTorch has written, without running their code."""

import collections
import pickle
import re
import struct
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ignite_tasks.core.errors import DataError

LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
# Published checkpoints store these beside the tensors. Their values are never needed.
METADATA_GLOBALS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{package}.multiarray.{name}"
        for package in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
)
STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
MALFORMED_FILE_ERRORS = (
    *(pickle.UnpicklingError, SafetensorError, struct.error, EOFError, OSError, RuntimeError),
    *(LookupError, ValueError, TypeError, AttributeError, OverflowError, MemoryError),
)


class _IgnoredValue:
    """Is unpickled in place of a value of METADATA_GLOBALS, so that no code of theirs runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_checkpoint(path: Path) -> Any:
    """The content of a safetensors file or of a `torch.save` file, on the CPU."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"PK"):
                return _read_legacy_checkpoint(file, path.stat().st_size)
        with torch.serialization.safe_globals([(_IgnoredValue, name) for name in METADATA_GLOBALS]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except MALFORMED_FILE_ERRORS as error:
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            problem = f"holds an object of type {match[1]}, whose code would have to run"
        elif isinstance(error, PermissionError):
            problem = f"cannot be read: {error.strerror}"
        else:
            problem = "is damaged, or is not a checkpoint"
        raise DataError(
            f"{path} {problem}. Save the weights with torch.save(model.state_dict(), FILE)."
        ) from None


def _read_legacy_checkpoint(file: IO[bytes], file_size: int) -> Any:
    """The format before PyTorch 1.6, which `weights_only=True` no longer reads.

    It is five pickles (magic number, version, system, content, storage keys), and then each
    storage's element count and bytes.
    """
    storages: dict[str, torch.Tensor] = {}

    def read_pickle() -> Any:
        return _LegacyUnpickler(file, storages, file_size).load()

    if read_pickle() != LEGACY_MAGIC_NUMBER:
        raise ValueError("The magic number is wrong.")
    _, _, content, keys = (read_pickle() for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise ValueError("The storage keys do not match the tensors.")
    for storage in (storages[key] for key in keys):
        (element_count,) = struct.unpack("<q", file.read(8))
        byte_count = file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if (element_count, byte_count) != (storage.numel(), storage.nbytes):
            raise EOFError
    return content


def _rebuild_tensor(storage: torch.Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Any:
    return storage.as_strided(size, stride, storage.storage_offset() + offset)  # checks its bounds


class _LegacyUnpickler(pickle.Unpickler):
    """Represents a storage as a flat tensor, which is filled once the pickles have been read."""

    def __init__(self, file: IO[bytes], storages: dict[str, torch.Tensor], file_size: int) -> None:
        super().__init__(file, encoding="latin1")  # decodes any string of Python 2
        self._storages, self._remaining_bytes = storages, file_size

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if match := re.fullmatch(r"torch(?:\.cuda)?\.(\w+)Storage", qualified_name):
            return STORAGE_DTYPES[match[1]]
        # Lambdas, because a pickle can set attributes on what it is given.
        allowed: dict[str, Any] = dict.fromkeys(METADATA_GLOBALS, _IgnoredValue) | {
            "collections.OrderedDict": collections.OrderedDict,
            "torch.Size": tuple,
            "__builtin__.set": set,
            "_codecs.encode": lambda *_: b"",  # NumPy's bytes
            "torch._utils._rebuild_tensor": lambda *arguments: _rebuild_tensor(*arguments),
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _rebuild_tensor(*arguments),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if qualified_name not in allowed:
            raise pickle.UnpicklingError(f"GLOBAL {qualified_name} is not allowed.")
        return allowed[qualified_name]

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, dtype, key, _, element_count, view = identifier
        if key not in self._storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise EOFError
            self._storages[key] = torch.empty(element_count, dtype=dtype)
        storage = self._storages[key]
        return storage if view is None else storage[view[1] : view[1] + view[2]]
