"""Read a raw store with NumPy and h5py alone, on Python 3.7 or newer: `python read_store_without_ffkit.py STORE`."""

import gzip
import json
import sys
from pathlib import Path

import h5py


def read_faces(store, split=None, scheme="official"):
    """Yield each face as (RGB uint8 image, label, split, video id)."""
    with gzip.open(Path(store, "catalogue.jsonl.gz"), "rt", encoding="utf-8") as lines:
        header, *videos = map(json.loads, lines)
    if header["settings"]["codec"] != "raw" or header["pending"]:
        raise ValueError("Expected a finished store with the raw codec.")
    for video in sorted(videos, key=lambda video: video["id"]):
        video_split = video["splits"].get(scheme)
        if not video["face_count"] or split not in (None, video_split):
            continue
        rows = slice(video["first_row"], video["first_row"] + video["face_count"])
        with h5py.File(Path(store, video["shard"]), "r") as shard:
            images, tracks = shard["images"][rows], shard["faces"][rows]["track"]
        # In a fake with several people, only the tracks known to be altered are valid training samples.
        is_mixed = split == "train" and video["label"] == 1 and (video["people"] > 1 or video["altered"])
        for image, track in zip(images, tracks):
            if not is_mixed or track in video["altered"]:
                yield image, video["label"], video_split, video["id"]


if __name__ == "__main__":
    for image, label, split, video in read_faces(sys.argv[1]):
        print(video, label, split, image.shape, image.sum())
