"""Reads entire stores for comparison."""

from pathlib import Path

import numpy as np

from ffkit import FaceDataset
from ffkit.store import Store


def read_images(store):
    faces = FaceDataset(store)
    return faces.read_images(np.arange(len(faces)))


def read_contents(store):
    """Return the ids, statuses and pixels, which are independent of the division into shards."""
    return [(video.id, video.status) for video in Store(store).videos], read_images(store).tobytes()


def take_snapshot(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}
