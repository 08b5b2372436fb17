"""Buffers for a video's perturbed crops: in memory, or in temporary files above a size limit."""

import math
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ffkit.system.files import translate_write_errors

MAX_IN_MEMORY_BYTES = 256 << 20


class SpilledCrops(Sequence[np.ndarray]):
    """A file-backed substitute for an NxHxWx3 array. The file is unlinked, so a killed process leaves nothing."""

    def __init__(self, shape: tuple[int, ...], directory: Path):
        self._indices, self._crop_shape, self._directory = range(shape[0]), shape[1:], directory
        self._crop_bytes = math.prod(self._crop_shape)
        with translate_write_errors(directory):
            self._file = tempfile.TemporaryFile(prefix=".", dir=directory)  # noqa: SIM115 - closed by the finalizer
        weakref.finalize(self, self._file.raw.close)

    def __len__(self) -> int:
        return len(self._indices)

    def __setitem__(self, index: int, crop: np.ndarray) -> None:
        with translate_write_errors(self._directory):
            self._file.seek(index * self._crop_bytes)
            self._file.write(crop.data)
            self._file.flush()

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[item_index] for item_index in self._indices[index]]
        crop = np.empty(self._crop_shape, np.uint8)
        os.preadv(self._file.fileno(), [crop.data], self._indices[index] * self._crop_bytes)
        return crop


type Crops = np.ndarray | SpilledCrops


def allocate_crop_buffers(count: int, shape: tuple[int, ...], directory: Path | None) -> list[Crops]:
    """Allocate `count` buffers of `shape`. They spill to `directory`, by default the system's temporary one."""
    if count * math.prod(shape) <= MAX_IN_MEMORY_BYTES:
        return [np.empty(shape, np.uint8) for _ in range(count)]
    return [SpilledCrops(shape, directory or Path(tempfile.gettempdir())) for _ in range(count)]
