"""Each format is read back as its consumers read it, with Pillow for the pixels."""

import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from webdataset import WebDataset

from ffkit.export import export_store, webdataset
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit

REAL = "original_sequences/youtube/c23/videos/000.mp4"
FAKE = "manipulated_sequences/{}/c23/videos/000_003.mp4"


@pytest.fixture
def videos(tmp_path):
    ffpp = {"dataset": "ffpp", "compression": "c23"}
    videos = [
        make_synthetic_video(REAL, **ffpp),
        make_synthetic_video(FAKE.format("Deepfakes"), label=1, method="Deepfakes", masks=True, **ffpp),
        make_synthetic_video(FAKE.format("FaceSwap"), label=1, method="FaceSwap", split="test", **ffpp),
        make_synthetic_video(REAL.replace("000", "001"), faces=0, **ffpp),
    ]
    del videos[1].masks[3]
    write_store(tmp_path / "shards/ffpp", videos, codec="compact")
    return {video.video.id: video for video in videos}


def read_pixels(file):
    return np.asarray(Image.open(file))


def threshold_masks(masks):
    """The stored masks have random levels, as shaded masks do. Levels above 16 mean altered."""
    return np.where(np.asarray(masks) > 16, 255, 0)


def read_table(directory):
    with (directory / "faces.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_images_format_matches_its_table(videos, tmp_path):
    assert "12 faces from 3 videos" in run_ffkit("export").stdout
    out = tmp_path / "exports/ffpp-images"
    rows = read_table(out)
    for row in rows:
        stored, face_index = videos[row["video"]], int(row["frame"]) // 10
        assert np.array_equal(read_pixels(out / row["path"]), stored.images[face_index])
        assert (int(row["label"]), row["split"]) == (stored.video.label, stored.video.splits["official"])
        assert bool(row["mask"]) == (face_index in stored.masks)
        if face_index in stored.masks:
            assert np.array_equal(read_pixels(out / row["mask"]), threshold_masks(stored.masks[face_index]))
    assert (len(rows), len(list(out.rglob("*.png")))) == (12, 15)
    assert sorted(path.name for path in (out / "images/train").iterdir()) == ["0_real", "1_fake"]


def test_deepfakebench_json_has_the_required_keys_and_paths(videos, tmp_path):
    notes = run_ffkit("export", "--format", "deepfakebench", "--out", "out").stderr
    assert all(
        part in notes for part in ("No landmarks/", "--crop deepfakebench", "5 fake faces have no mask")
    )
    documents = {
        path.stem: json.loads(path.read_text()) for path in (tmp_path / "out/dataset_json").iterdir()
    }
    assert {name: sorted(document[name]) for name, document in documents.items()} == {
        "FaceForensics++": ["FF-DF", "FF-FS", "FF-real"],
        "FF-DF": ["FF-DF", "FF-real"],
        "FF-FS": ["FF-FS", "FF-real"],
    }
    classes = documents["FaceForensics++"]["FaceForensics++"]
    assert classes["FF-real"]["test"] == classes["FF-real"]["val"] == {"c23": {}}
    assert list(classes["FF-real"]["train"]["c23"]) == ["000"]
    entry, stored = classes["FF-DF"]["train"]["c23"]["000_003"], videos[FAKE.format("Deepfakes")]
    assert entry["label"] == "FF-DF"
    assert Path(entry["frames"][1]).samefile("out/manipulated_sequences/Deepfakes/c23/frames/000_003/010.png")
    assert np.array_equal([read_pixels(path) for path in entry["frames"]], stored.images)
    assert entry["masks"] == [path.replace("frames", "masks") for path in entry["frames"][:3]]
    assert np.array_equal(
        [read_pixels(path) for path in entry["masks"]], threshold_masks(list(stored.masks.values()))
    )
    assert len(list((tmp_path / "out").rglob("*.png"))) == 15


def test_deepfakebench_lists_each_track_as_a_video(tmp_path):
    video = make_synthetic_video("Celeb-real/id0_0000.mp4", dataset="celebdf")
    video.rows["frame"], video.rows["track"] = (0, 5, 0, 5), (0, 0, 1, 1)
    store = write_store(tmp_path / "store", [video], face="all")
    run_ffkit("export", store, "--format", "deepfakebench", "--out", "out", "--path-prefix", "./datasets/rgb")
    classes = json.loads((tmp_path / "out/dataset_json/Celeb-DF-v2.json").read_text())["Celeb-DF-v2"]
    frames = classes["CelebDFv2_real"]["train"]["id0_0000_track1"]["frames"]
    assert frames == [f"./datasets/rgb/Celeb-real/frames/id0_0000_track1/00{frame}.png" for frame in (0, 5)]
    assert len(list(export_store(store).path.rglob("*.png"))) == 4


def load_as_deepfakebench(path):
    """Load the face and the mask (or None) as DeepfakeBench does, with its default `rgb_dir`."""
    path = path if path.startswith(".") else "././datasets/rgb\\" + path
    mask = Path(path.replace("frames", "masks"))
    return read_pixels(path), read_pixels(mask) if mask.exists() else None


def list_train_frames(out, dataset):
    classes = json.loads((out / f"dataset_json/{dataset}.json").read_text())[dataset]
    return [
        path for splits in classes.values() for entry in splits["train"].values() for path in entry["frames"]
    ]


@pytest.mark.parametrize("name", ["a.mp4", "all_frames/my frames.mp4", "frames/a\\b.mp4"])
def test_deepfakebench_paths_resolve_from_any_location(name, tmp_path, monkeypatch):
    video = make_synthetic_video(name, label=1, masks=True)
    store = write_store(tmp_path / "store", [video])
    checkout = tmp_path / "some/where/else/DeepfakeBench"
    checkout.mkdir(parents=True)

    def assert_loads(out):
        monkeypatch.chdir(checkout)
        paths = list_train_frames(out, "folder")
        assert not any("\\" in path for path in paths)  # DeepfakeBench splits at backslashes
        images, masks = zip(*map(load_as_deepfakebench, paths), strict=True)
        assert np.array_equal(images, video.images)
        assert np.array_equal(masks, threshold_masks(list(video.masks.values())))

    out = export_store(store, tmp_path / "out", format="deepfakebench").path
    assert_loads(out)
    assert_loads(export_store(store, out.rename(tmp_path / "moved"), format="deepfakebench").path)
    for prefix in ("./datasets/rgb/mine", str(tmp_path / "mounted")):
        out = export_store(store, tmp_path / "out", format="deepfakebench", path_prefix=prefix).path
        (checkout / prefix).parent.mkdir(parents=True, exist_ok=True)
        assert_loads(out.rename(checkout / prefix))


def test_deepfakebench_rejects_paths_that_hide_masks(videos, tmp_path):
    message = run_ffkit("export", "--format", "deepfakebench", "--out", "my_frames", status=2).stderr
    assert "Choose an --out or a --path-prefix" in message
    assert not (tmp_path / "my_frames").exists()


def test_track_suffix_is_added_only_for_several_people(tmp_path):
    single, pair = make_synthetic_video("alone.mp4", faces=1), make_synthetic_video("pair.mp4", faces=2)
    pair.rows["frame"], pair.rows["track"] = (0, 0), (0, 1)
    store = write_store(tmp_path / "store", [single, pair])
    for format, names in {
        "images": ["alone/000.png", "pair/000_track0.png", "pair/000_track1.png"],
        "deepfakebench": ["alone/000.png", "pair_track0/000.png", "pair_track1/000.png"],
    }.items():
        paths = sorted(export_store(store, format=format).path.rglob("*.png"))
        assert [f"{path.parent.name}/{path.name}" for path in paths] == names
        assert np.array_equal([read_pixels(path) for path in paths], [*single.images, *pair.images])


def read_tars(directory, *members):
    tars = sorted(map(str, directory.glob("*.tar")))
    return list(WebDataset(tars, shardshuffle=False).decode("rgb8").to_tuple(*members))


def test_webdataset_reads_every_member_of_every_sample(videos, tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset, "FACES_PER_TAR", 4)
    run_ffkit("export", "--format", "webdataset", "--out", "out")
    tars = sorted(path.name for path in (tmp_path / "out").glob("*.tar"))
    assert tars == ["test-000000.tar", "train-000000.tar", "train-000001.tar"]
    samples = read_tars(tmp_path / "out", "png", "mask.png", "cls", "json")
    assert len(samples) == 12
    for image, mask, label, metadata in samples:
        stored, face_index = videos[metadata["video"]], metadata["frame"] // 10
        assert label == metadata["label"] == stored.video.label
        assert np.array_equal(image, stored.images[face_index])
        assert np.array_equal(mask[..., 0], threshold_masks(stored.masks.get(face_index, np.zeros((32, 32)))))
        assert metadata["has_mask"] == (label == 0 or face_index in stored.masks)
        assert np.array_equal(metadata["landmarks"], stored.rows["landmarks"][face_index])


def test_webdataset_labels_unlabelled_faces_minus_one(tmp_path):
    videos = [make_synthetic_video(f"{label}.mp4", label=label, faces=1) for label in (0, 1, None)]
    out = export_store(write_store(tmp_path / "store", videos), format="webdataset").path
    assert {(cls, metadata["label"]) for cls, metadata in read_tars(out, "cls", "json")} == {
        (0, 0),
        (1, 1),
        (-1, None),
    }
    with pytest.raises(ValueError, match=r"mask\.png"):
        read_tars(out, "mask.png")


names = st.tuples(
    st.sampled_from(["", "x/", "x/videos/"]),
    st.sampled_from(["a", "A", "a.b", "é b"]),
    st.sampled_from([".mp4", ".avi"]),
).map("".join)


@settings(max_examples=15)
@example({"real/1.mp4": 0, "fake/1.mp4": 1})
@given(st.dictionaries(names, st.sampled_from([0, 1]), min_size=1, max_size=8))
def test_colliding_names_are_deduplicated(labels):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        videos = [make_synthetic_video(id, label=label, faces=1, size=8) for id, label in labels.items()]
        store = write_store(directory / "store", videos, videos_per_shard=8)
        for format in ("images", "deepfakebench"):
            out = export_store(store, directory / format, format=format).path
            assert len({str(path).lower() for path in out.rglob("*.png")}) == len(labels)
        classes = json.loads((out / "dataset_json/folder.json").read_text())["folder"]
        assert sum(len(splits["train"]) for splits in classes.values()) == len(labels)
        # DeepfakeBench's video AUC groups frames by directory name, regardless of label.
        assert len({path.parent.name for path in out.rglob("*.png")}) == len(labels)


def test_csv_escapes_formulas(tmp_path):
    out = export_store(write_store(tmp_path / "store", [make_synthetic_video("=1+1.mp4", faces=1)])).path
    (row,) = read_table(out)
    assert row["video"] == "'=1+1.mp4"
    assert (out / row["path"]).is_file()


@pytest.mark.parametrize(
    ("fields", "format", "message"),
    [
        ({"label": None}, "deepfakebench", "requires a label and a split"),
        ({"splits": {"grouped": "train"}}, "images", "--scheme"),
        ({"faces": 0}, "webdataset", "no faces"),
    ],
)
def test_missing_requirement_is_named(fields, format, message, tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("a.mp4", **fields)])
    assert message in run_ffkit("export", store, "--format", format, "--out", "out", status=2).stderr
    assert not (tmp_path / "out").exists()
