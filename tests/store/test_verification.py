import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

from ffkit import FaceDataset, Store
from ffkit.core.errors import DamagedStoreError, InputError
from ffkit.store import layout, verify_store
from ffkit.store.shard_writer import ShardWriter
from ffkit.store.writer import open_for_writing
from tests.faults import flip_byte
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit

VIDEOS = [make_synthetic_video(f"{n}.mp4", label=n % 2, masks=bool(n % 2), size=16) for n in range(4)]


def read_all(store):
    faces = FaceDataset(store, masks=True)
    return [{key: np.asarray(value).tolist() for key, value in face.items()} for face in faces], faces.videos


@pytest.mark.parametrize("codec", ["raw", "compact"])
@pytest.mark.parametrize("with_catalogue", [True, False])
def test_flipped_shard_byte_is_detected_and_never_returned(tmp_path, codec, with_catalogue):
    store = write_store(tmp_path / "store", VIDEOS, codec=codec)
    if not with_catalogue:
        (store / "catalogue.jsonl.gz").unlink()
    (shard,) = store.glob("*.h5")
    expected, size = read_all(store), shard.stat().st_size
    for offset in [*random.Random(0).sample(range(size), 100), *range(size - 84, size, 3)]:
        flip_byte(shard, offset)
        assert list(verify_store(store).damaged) == [shard.name]
        try:
            assert read_all(store) == expected
        except DamagedStoreError as error:
            assert shard.name in str(error)
        flip_byte(shard, offset)


def test_damaged_catalogue_is_rebuilt(tmp_path):
    store = write_store(tmp_path / "store", VIDEOS)
    catalogue, expected = store / "catalogue.jsonl.gz", read_all(store)
    for offset in range(0, catalogue.stat().st_size, 7):
        flip_byte(catalogue, offset)
        assert read_all(store) == expected
        flip_byte(catalogue, offset)


def test_flipped_column_byte_is_never_returned(tmp_path):
    store = shutil.copytree(Path(__file__).parent / "format_v2", tmp_path / "store")

    def read_columns():
        faces = FaceDataset(store, landmarks=True, timestamps=True)
        return [(face["timestamp"], face["mesh"].tolist()) for face in faces]

    expected = read_columns()
    for column in store.glob("*.npy"):
        size = column.stat().st_size
        for offset in [*range(12), *random.Random(0).sample(range(size), 30)]:
            flip_byte(column, offset)
            try:
                assert read_columns() == expected
            except DamagedStoreError as error:
                assert column.name in str(error) and verify_store(store).damaged
            flip_byte(column, offset)


def truncate_shard(shard):
    shard.write_bytes(shard.read_bytes()[:5000])


def add_external_storage(shard):
    with h5py.File(shard, "r+") as file:
        shape = file.pop("images").shape
        file.create_dataset("images", shape, np.uint8, external=[(__file__, 0, h5py.h5f.UNLIMITED)])


@pytest.mark.parametrize("damage", [truncate_shard, add_external_storage, lambda shard: shard.unlink()])
def test_repair_removes_only_damaged_shard(tmp_path, damage):
    store = write_store(tmp_path / "store", VIDEOS, videos_per_shard=2)
    shard = store / Store(store).videos[0].shard
    damage(shard)
    with pytest.raises(DamagedStoreError, match=shard.name):
        FaceDataset(store)
    assert shard.name in run_ffkit("verify", store, status=1).stdout
    run_ffkit("verify", store, "--repair")
    assert [video.id for video in Store(store).videos] == ["2.mp4", "3.mp4"]
    assert Store(store).pending == ["0.mp4", "1.mp4"]
    assert "intact" in run_ffkit("verify", store).stdout


def test_shard_truncated_while_open_is_reported(tmp_path):
    store = write_store(tmp_path / "store", VIDEOS)
    faces = FaceDataset(store)
    faces[0]
    (shard,) = store.glob("*.h5")
    truncate_shard(shard)
    with pytest.raises(DamagedStoreError, match=shard.name):
        faces[-1]


def test_newer_format_is_rejected_and_not_repaired(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layout, "FORMAT_VERSION", 3)
        write_store(tmp_path / "store", VIDEOS)
    (tmp_path / "store/catalogue.jsonl.gz").unlink()
    with pytest.raises(InputError, match="Upgrade ffkit"):
        Store(tmp_path / "store")
    assert "Upgrade ffkit" in run_ffkit("verify", tmp_path / "store", "--repair", status=2).stderr
    assert len(list(tmp_path.glob("store/*.h5"))) == 1


def test_repair_keeps_changes_newer_than_catalogue(tmp_path):
    store = write_store(tmp_path / "store", VIDEOS)
    with open_for_writing(store, Store(store).settings) as writer, ShardWriter(writer.target) as shard:
        shard.update(replace(writer.videos["0.mp4"], label=1))
        shard.commit(retired=["3.mp4"])
    verify_store(store, repair=True)
    assert ([video.label for video in Store(store).videos], Store(store).pending) == ([1, 1, 0], [])


def test_pruning_many_shards_keeps_faces_and_retirements(tmp_path):
    videos = [make_synthetic_video(f"{n:02}.mp4", faces=1, size=16) for n in range(80)]
    store = write_store(tmp_path / "store", videos, videos_per_shard=2)
    kept = read_all(store)[0][::2]
    with open_for_writing(store, Store(store).settings) as writer:
        writer.commit(retired={faces.video.id for faces in videos[1::2]})
        writer.free_space()
    assert read_all(store)[0] == kept and verify_store(store).faces == 40
    (store / "catalogue.jsonl.gz").unlink()
    assert read_all(store)[0] == kept
