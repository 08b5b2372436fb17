"""Deepfake datasets as aligned faces in HDF5 shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ffkit.store import FaceDataset, Store

__version__ = "0.1.0"
__all__ = ["FaceDataset", "Store"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that `ffkit --help` does not import numpy.
    if name in __all__:
        return getattr(import_module("ffkit.store"), name)
    raise AttributeError(f"module 'ffkit' has no attribute {name!r}")
