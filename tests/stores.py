"""Stores of synthetic faces, for tests that need no video."""

import hashlib

import numpy as np

from ffkit.core.records import SCHEMES
from ffkit.store import FACE_DTYPE, Settings, StoredVideo, VideoFaces
from ffkit.store.shard_writer import ShardWriter
from ffkit.store.writer import open_for_writing


def make_synthetic_video(
    name, *, label=0, split="train", faces=4, size=32, images=None, masks=False, **fields
):
    """Create a video with seeded random pixels, unless `images` are given. `fields` are those of StoredVideo."""
    digest = hashlib.sha256(name.encode()).hexdigest()[:24]
    rng = np.random.default_rng(int(digest, 16))
    if images is None:
        images = rng.integers(0, 256, (faces, size, size, 3), np.uint8)
    rows = np.zeros(len(images), FACE_DTYPE)
    rows["frame"] = rows["requested_frame"] = np.arange(len(rows)) * 10
    rows["score"], rows["box"], rows["affine"] = 0.9, (100, 100, 200, 220), np.eye(2, 3)
    rows["landmarks"] = rows["frame_landmarks"] = rng.uniform(0, size, (len(rows), 5, 2))
    defaults = {
        "root": "/videos",
        "dataset": "folder",
        "method": {0: "real", 1: "swap", None: ""}[label],
        "target": f"folder/{name}",
        "splits": dict.fromkeys(SCHEMES, split),
        "status": "ok" if len(rows) else "no_face",
        "sampled_frames": len(rows) or 4,
        "frame_count": 100,
        "width": 640,
        "height": 480,
        "codec": "h264",
        "digest": digest,
    }
    video = StoredVideo(id=name, label=label, **defaults | fields)
    return VideoFaces(
        video, rows, images, dict(enumerate(image[..., 0] for image in images)) if masks else {}
    )


def write_store(path, videos, *, videos_per_shard=4, **settings):
    """Write `videos` as a store. `settings` are those of Settings."""
    size = next((len(video.images[0]) for video in videos if len(video.images)), 32)
    with open_for_writing(path, Settings(**{"size": size} | settings)) as store:
        store.commit()
        for first in range(0, len(videos), videos_per_shard):
            with ShardWriter(store.target) as shard:
                for video in videos[first : first + videos_per_shard]:
                    shard.add(video)
                shard.commit()
        store.commit()
    return path
