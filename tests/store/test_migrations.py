"""Stores of each released format version must keep opening. Never regenerate the `format_v*` directories."""

import errno
import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from ffkit import FaceDataset, Store
from ffkit.core.errors import FfkitError
from ffkit.store import verify_store
from ffkit.store.writer import open_for_writing

FINGERPRINTS = {"raw": "3b4731465823731c", "compact": "b846a226aece24b1"}


def make_pixels(video_index):
    return ((np.arange(2 * 16 * 16 * 3) * (video_index + 3)) % 251).astype(np.uint8).reshape(2, 16, 16, 3)


@pytest.mark.parametrize("codec", ["raw", "compact"])
@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize("is_migrated", [False, True])
def test_version_1_opens_with_all_data(tmp_path, codec, with_index, is_migrated):
    store = shutil.copytree(Path(__file__).parent / "format_v1" / codec, tmp_path / "store")
    if not with_index:
        (store / "index.json.zst").unlink()
    if is_migrated:
        with open_for_writing(store, Store(store).settings) as writer:
            writer.commit()
        assert not (store / "index.json.zst").exists()
    assert Store(store).fingerprint == FINGERPRINTS[codec]
    faces = FaceDataset(store, masks=True)
    assert [(video.id, video.label, video.split, video.status) for video in faces.videos] == [
        ("a.mp4", 0, "train", "ok"),
        ("b.mp4", 1, "test", "ok"),
        ("c.mp4", 0, "train", "no_face"),
    ]
    assert np.array_equal([face["image"] for face in faces], np.concatenate([make_pixels(0), make_pixels(1)]))
    stored_mask = Store(store).read(faces.videos[1]).masks[1]
    assert np.array_equal(stored_mask, make_pixels(1)[1, ..., 0])
    assert np.array_equal(faces[3]["mask"], 255 * (stored_mask > 16))
    assert (faces[3]["frame"], faces[3]["affine"].tolist()) == (10, [[1, 0, 0], [0, 1, 0]])
    assert not verify_store(store).damaged


@pytest.mark.parametrize("with_catalogue", [True, False])
def test_version_2_opens_with_all_data(tmp_path, with_catalogue):
    store = shutil.copytree(Path(__file__).parent / "format_v2", tmp_path / "store")
    if not with_catalogue:
        (store / "catalogue.jsonl.gz").unlink()
    assert Store(store).fingerprint == "1ca755001a7a1d77"
    faces = FaceDataset(store, masks=True, landmarks=True, timestamps=True)
    assert [(video.id, video.label, video.split, video.people, video.altered) for video in faces.videos] == [
        ("a.mp4", 0, "val", 1, ()),
        ("b.mp4", 1, "train", 2, (1,)),
    ]
    assert np.array_equal([face["image"] for face in faces], np.concatenate([make_pixels(0), make_pixels(1)]))
    stored_mask = Store(store).read(faces.videos[1]).masks[1]
    assert np.array_equal(stored_mask, make_pixels(1)[1, ..., 0])
    assert np.array_equal(faces[3]["mask"], 255 * (stored_mask > 16))
    assert (faces[3]["timestamp"], faces[3]["mesh"][467].tolist()) == (0.5, [1870, 1871])
    assert [face["track"] for face in FaceDataset(store, "train")] == [1]
    assert not verify_store(store).damaged


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_interrupted_migration_loses_nothing_and_resumes(tmp_path, monkeypatch, fault):
    def migrate_store(store):
        with open_for_writing(store, Store(store).settings) as writer:
            writer.commit(updated=[replace(writer.videos["a.mp4"], method="corrected")])
            writer.add_column("timestamp", lambda video: np.full(video.face_count, 7, np.float32))

    original_replace = Path.replace
    for allowed_count in itertools.count():
        store = shutil.copytree(Path(__file__).parent / "format_v1/raw", tmp_path / str(allowed_count))
        counter = itertools.count()

        def replace_or_fail(path, target, counter=counter, allowed_count=allowed_count):
            if next(counter) >= allowed_count:
                raise fault
            return original_replace(path, target)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt, FfkitError):
            patch.setattr(Path, "replace", replace_or_fail)
            migrate_store(store)
            break
        faces = FaceDataset(store)
        assert np.array_equal(faces.read_images(range(4)), np.concatenate([make_pixels(0), make_pixels(1)]))
        assert [video.split for video in faces.videos] == ["train", "test", "train"]
        migrate_store(store)
        faces = FaceDataset(store, timestamps=True)
        assert faces.videos[0].method == "corrected" and [face["timestamp"] for face in faces] == [7] * 4
        assert not verify_store(store).damaged
    assert allowed_count >= 3  # a shard, the catalogue and a column
