"""Features on disk, addressed by the pixels and the encoder that they were computed from."""

import hashlib
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import RunError, print_note
from ignite_tasks.core.tensors import hash_weights
from ignite_tasks.data.cache import get_cache_directory


class FeatureStore:
    """Memoizes an encoder per sample. No file name, time or setting is part of a key.

    A key is a digest of the decoded and cropped pixels, so a changed file or transform has a new
    one. The directory is named by a digest of the encoder's weights, the source of its layers, and
    its output for a fixed input, which also covers its options and the precision.

    Args:
        encoder: A deterministic module in eval mode.
        example: A batch that has the shape and the device of its inputs.
        autocast: Gives the context in which the encoder runs.
    """

    def __init__(
        self,
        encoder: nn.Module,
        example: Tensor,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._encoder, self._autocast, self._is_writable = encoder, autocast, True
        generator = torch.Generator().manual_seed(0)
        probe = torch.randint(256, (1, *example.shape[1:]), generator=generator, dtype=torch.uint8)
        digest = hashlib.sha256(f"{hash_weights(encoder)} {probe.shape}".encode())
        digest.update(self._run_encoder(probe.to(example.device))[0].tobytes())
        for source in sorted(set(map(_find_source_file, encoder.modules()))):
            digest.update(Path(source).read_bytes() if Path(source).is_file() else b"")
        self.directory = get_cache_directory() / "features" / digest.hexdigest()[:32]
        self.computed_count = 0

    def encode_batch(self, pixels: Tensor) -> Tensor:
        """Return the float32 features of uint8 `pixels`, on the CPU."""
        channels_last = pixels.movedim(1, -1).cpu().contiguous().numpy()
        paths = [self.directory / f"{hashlib.sha256(s).hexdigest()}.npy" for s in channels_last]
        rows: list[Any] = list(map(_read_features, paths))
        if missing := [index for index, row in enumerate(rows) if row is None]:
            self.computed_count += len(missing)
            for index, row in zip(missing, self._run_encoder(pixels[missing])):
                rows[index] = row
                self._write_features(paths[index], row)
        return torch.from_numpy(np.stack(rows))

    def _run_encoder(self, pixels: Tensor) -> np.ndarray:
        """On a CPU, each thread takes whole samples.

        Threads that share an operator wait for each other, which takes several times as long while
        the loaders or other programs use a core. The result is also independent of their number.
        """

        def encode_samples(samples: Tensor) -> np.ndarray:
            with torch.no_grad(), self._autocast():  # both are thread-local
                return self._encoder(samples).float().cpu().numpy()

        if pixels.device.type != "cpu":
            return encode_samples(pixels)
        thread_count = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(thread_count, "", torch.set_num_threads, (1,)) as pool:
                return np.concatenate(list(pool.map(encode_samples, pixels.split(1))))
        finally:
            torch.set_num_threads(thread_count)

    def _write_features(self, path: Path, features: np.ndarray) -> None:
        if not self._is_writable:
            return
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as partial, partial.open("wb") as file:
                np.save(file, features)
        except (OSError, RunError) as error:
            self._is_writable = False
            print_note(f"The features are kept in memory only: {error}")


def _find_source_file(layer: nn.Module) -> str:
    return getattr(inspect.getmodule(type(layer)), "__file__", None) or ""


def _read_features(path: Path) -> np.ndarray | None:
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError):  # absent or truncated
        return None
