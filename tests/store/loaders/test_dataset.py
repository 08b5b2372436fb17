import json
import pickle
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffkit import FaceDataset, Store
from ffkit.core.errors import InputError
from ffkit.store import Perturbation, find_default_store
from tests.stores import make_synthetic_video, write_store

VIDEOS = [
    make_synthetic_video("a.mp4"),
    make_synthetic_video("b é.mp4", label=1, masks=True),
    make_synthetic_video("c.mp4", faces=0),
    make_synthetic_video("d.mp4", label=1, split="test", method="Face2Face", faces=3),
    make_synthetic_video("e.mp4", split="test", faces=1),
]
IMAGES = np.concatenate([video.images for video in VIDEOS])


@pytest.fixture(params=["raw", "compact"])
def store(tmp_path, request):
    return write_store(tmp_path / "store", VIDEOS, videos_per_shard=2, codec=request.param)


def test_samples_equal_the_written_faces(store):
    faces = FaceDataset(store)
    assert np.array_equal([face["image"] for face in faces], IMAGES)
    assert np.array_equal(faces.read_images(np.array([7, 0, -1])), IMAGES[[7, 0, -1]])
    face = faces[5]
    assert list(face) == ["image", "label", "video", "frame", "track", "landmarks", "affine"]
    assert (face["label"], face["video"], face["frame"]) == (1, "b é.mp4", 10)
    assert np.array_equal(face["landmarks"], VIDEOS[1].rows["landmarks"][1])
    assert [video.face_count for video in faces.videos] == [4, 4, 0, 3, 1]
    with pytest.raises(IndexError):
        faces[len(faces)]


@pytest.mark.parametrize(
    ("selection", "initials"),
    [
        ({"split": "test"}, "de"),
        ({"split": ["train", "test"], "label": "fake"}, "bd"),
        ({"label": 0}, "ace"),
        ({"method": ["face2face", "real"]}, "acde"),
        ({"where": lambda video: video.face_count == 4}, "ab"),
    ],
)
def test_selection_filters_videos(store, selection, initials):
    faces = FaceDataset(store, **selection)
    assert "".join(video.id[0] for video in faces.videos) == initials
    expected = np.concatenate([video.images for video in VIDEOS if video.video.id[0] in initials])
    assert np.array_equal(faces.read_images(range(len(faces))), expected)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"split": "val"}, "another `scheme`"),
        ({"split": "valid"}, "train, val, test"),
        ({"scheme": "mine"}, "official, grouped, paper"),
        ({"method": "Deepfakes"}, "Face2Face"),
        ({"label": 2}, "real, fake"),
    ],
)
def test_invalid_selection_lists_the_choices(store, selection, message):
    with pytest.raises(InputError, match=message):
        FaceDataset(store, **selection)


def test_masks_and_image_transform_are_applied(store):
    faces = FaceDataset(store, masks=True, transform=np.flipud)
    assert np.array_equal(faces[4]["image"], IMAGES[4, ::-1])
    assert np.array_equal(faces[4]["mask"], 255 * (IMAGES[4, ..., 0] > 16))
    assert [faces[index]["has_mask"] for index in (0, 4, 8)] == [True, True, False]
    assert not faces[0]["mask"].any()


def test_shaded_mask_is_binary_when_read(tmp_path):
    video = make_synthetic_video("a.mp4", label=1, dataset="ffpp", faces=1, size=8)
    video.masks[0] = np.tile(np.uint8([0, 3, 16, 40, 94, 150, 221, 255]), (8, 1))
    mask = FaceDataset(write_store(tmp_path / "store", [video]), masks=True)[0]["mask"]
    assert (mask.dtype, mask.tolist()) == (np.uint8, [[0, 0, 0, 255, 255, 255, 255, 255]] * 8)


def test_shared_video_is_yielded_once(tmp_path):
    first = write_store(tmp_path / "first", VIDEOS[:2])
    same_name_video = make_synthetic_video("b é.mp4", digest="other")
    second = write_store(tmp_path / "second", [VIDEOS[0], same_name_video])
    assert [video.id for video in FaceDataset([first, second]).videos] == ["a.mp4", "b é.mp4", "b é.mp4"]

    conflicting_store = write_store(tmp_path / "third", [make_synthetic_video("a.mp4", split="test")])
    with pytest.raises(InputError, match=r"a\.mp4 is in train .* and in test"):
        FaceDataset([first, conflicting_store], split="train")
    with pytest.raises(InputError, match=r"`size` is 32 in .*first and 48 in .*larger"):
        FaceDataset([first, write_store(tmp_path / "larger", [make_synthetic_video("z.mp4", size=48)])])


def test_moved_store_opens_without_its_catalogue(store, tmp_path):
    before = Store(store).fingerprint
    moved = shutil.move(store, tmp_path / "moved")
    (moved / "catalogue.jsonl.gz").unlink()
    assert Store(moved).fingerprint == before


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(1, 40), st.booleans(), st.booleans())
def test_shard_round_trips_and_is_plain_hdf5(tmp_path_factory, counts, size, masks, compact):
    videos = [
        make_synthetic_video(f"{n}.mp4", faces=count, size=size, masks=masks)
        for n, count in enumerate(counts)
    ]
    images = np.concatenate([video.images for video in videos])
    path = write_store(tmp_path_factory.mktemp("s"), videos, size=size, codec="compact" if compact else "raw")
    assert np.array_equal(FaceDataset(path).read_images(range(len(images))), images)
    with h5py.File(next(path.glob("*.h5"))) as shard:
        assert [video["face_count"] for video in json.loads(shard["header"][:].tobytes())["videos"]] == counts
        assert len(shard["faces"]["landmarks"]) == len(images)
        if not compact:
            assert np.array_equal(shard["images"], images)
            assert np.array_equal(shard["masks"], images[..., 0] if masks else images[:0, ..., 0])


def test_many_stores_share_a_bounded_number_of_open_files(tmp_path):
    videos = [make_synthetic_video(f"{n:03}.mp4", faces=1, size=8) for n in range(40)]
    store = write_store(tmp_path / "many", videos, videos_per_shard=1)
    before, limits = psutil.Process().num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * before + 100, limits[1]))
    try:
        datasets = [FaceDataset(store) for _ in range(20)]
        with ThreadPoolExecutor(4) as threads:
            for faces in datasets:
                images = [face["image"] for face in threads.map(faces.__getitem__, range(len(faces)))]
                assert np.array_equal(images, [video.images[0] for video in videos])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(pickle.loads(pickle.dumps(faces))[3]["image"], images[3])
    del datasets, faces
    assert psutil.Process().num_fds() <= before


def test_each_of_300_shards_is_opened_once(tmp_path, monkeypatch):
    videos = [make_synthetic_video(f"{n:03}.mp4", faces=1, size=8) for n in range(300)]
    faces = FaceDataset(write_store(tmp_path / "many", videos, videos_per_shard=1))
    list(faces)
    monkeypatch.delattr("os.open")
    assert len(list(faces)) == 300


def test_method_real_matches_every_real_video(tmp_path):
    store = write_store(
        tmp_path / "store", [make_synthetic_video("a", method="youtube"), make_synthetic_video("b", label=1)]
    )
    assert [video.id for video in FaceDataset(store, method=["real", "swap"]).videos] == ["a", "b"]


def test_training_split_has_only_altered_people(tmp_path):
    videos = [
        make_synthetic_video("known", label=1, people=2, altered=(1,)),
        make_synthetic_video("real", people=2),
        make_synthetic_video("tested", label=1, people=2, split="test"),
        make_synthetic_video("unknown", label=1, people=2),
    ]
    for video in videos:
        video.rows["track"] = (0, 0, 1, 1)
    store = write_store(tmp_path / "store", videos)

    def list_tracks(*split, **options):
        return sorted({(face["video"], face["track"]) for face in FaceDataset(store, *split, **options)})

    assert list_tracks("train") == [("known", 1), ("real", 0), ("real", 1)] == list_tracks(altered_only=True)
    assert list_tracks("test") == [("tested", 0), ("tested", 1)]
    assert np.array_equal(FaceDataset(store, "train").read_images([0, 1]), videos[0].images[2:])


def test_reading_imports_no_heavy_library(store):
    code = (
        "import sys; from ffkit import FaceDataset; FaceDataset(sys.argv[1])[0];"
        "print({'torch', 'av', 'cv2', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, store], text=True).strip() == "set()"


def test_default_store_ignores_perturbed_copies(tmp_path):
    with pytest.raises(InputError, match="no store"):
        find_default_store()
    write_store(tmp_path / "shards/one", VIDEOS)
    write_store(tmp_path / "shards/one-blur-3", VIDEOS, perturbation=Perturbation(kind="blur", level=3))
    assert find_default_store().name == "one"
    write_store(tmp_path / "shards/two", VIDEOS)
    with pytest.raises(InputError, match="shards/one, shards/two"):
        find_default_store()


def test_large_store_uses_its_array_cache_unless_stale(tmp_path, monkeypatch):
    def read_contents():
        faces = FaceDataset(tmp_path / "store", "train", method=["real", "swap"])
        return [(face["video"], face["label"], face["image"].tobytes()) for face in faces], faces.videos

    monkeypatch.setattr("ffkit.store.catalogue.LARGE_STORE_VIDEO_COUNT", 4)
    splits = ("train", "test", "train")
    videos = [
        make_synthetic_video(f"é{n}.jpg", label=n % 2, split=splits[n % 3], faces=n % 4) for n in range(12)
    ]
    arrays = write_store(tmp_path / "store", videos[:9]) / "catalogue.npz"
    stale = arrays.read_bytes()
    write_store(tmp_path / "store", [make_synthetic_video("é2.jpg", split="test"), *videos[9:]])
    store = Store(tmp_path / "store")
    assert len(FaceDataset(store, "train")) == 10
    assert "videos" not in vars(store)
    expected = read_contents()
    for content in (stale, stale[:-9], b""):
        arrays.write_bytes(content)
        assert read_contents() == expected


def test_val_as_test_is_reported(tmp_path, caplog):
    video = make_synthetic_video("source/val/val_0.mp4", dataset="ffiw", split="test")
    FaceDataset(write_store(tmp_path / "store", [video]), "test")
    assert "val split serves as its official test split" in caplog.text
