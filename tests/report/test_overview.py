import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffkit.report import describe_store
from ffkit.store import Store
from tests.faults import flip_byte
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit


def run_info(*arguments):
    return json.loads(run_ffkit("info", "--json", *arguments).stdout)


def test_counts_by_class_method_and_split(tmp_path):
    write_store(
        tmp_path / "shards/one",
        [
            make_synthetic_video("r0.mp4", target="t"),
            make_synthetic_video("r1.mp4", split="test", faces=1, sampled_frames=4, status="partial"),
            make_synthetic_video("f0.mp4", label=1, split="test", method="a", target="t"),
            make_synthetic_video("f1.mp4", label=1, split="val", method="b", faces=0),
            make_synthetic_video("u.mp4", label=None, split=None, faces=0, status="failed"),
        ],
    )
    report = run_info()
    assert (report["videos"], report["faces"], report["shards"], report["settings"]["size"]) == (5, 9, 2, 32)
    assert [
        (c["class_name"], c["method"], c["videos"], c["frames_with_face"]) for c in report["coverage"]
    ] == [
        ("real", "real", 2, 0.625),
        ("fake", None, 2, 0.5),
        ("fake", "a", 1, 1),
        ("fake", "b", 1, 0),
        ("unlabelled", "", 1, 0),
    ]
    assert report["coverage"][1]["statuses"] == {"ok": 1, "partial": 0, "no_face": 1, "failed": 0}
    assert report["splits"][0]["videos"]["test"] == {"real": 1, "fake": 1}
    text = run_ffkit("info").stdout
    assert "9 faces from 5 videos" in text
    assert "1 of 1 test fakes have their target video in training" in text


def test_coverage_counts_frames_not_faces(tmp_path):
    video = make_synthetic_video("a.mp4", sampled_frames=4, status="partial")
    video.rows["requested_frame"], video.rows["track"] = (0, 5, 0, 5), (0, 0, 1, 1)
    report = run_info(write_store(tmp_path / "store", [video], face="all"))
    assert report["coverage"][0]["frames_with_face"] == 0.5


def create_checkerboard(mean, amplitude):
    """Its brightness is `mean`, and its absolute Laplacian is 8 x `amplitude`."""
    signs = 2 * (np.indices((32, 32)).sum(axis=0) % 2) - 1
    return np.broadcast_to((mean + amplitude * signs)[..., None], (4, 32, 32, 3)).astype(np.uint8)


@pytest.mark.parametrize(
    ("feature", "fields", "typical"),
    [
        ("resolution", {"width": 168, "height": 168}, ("554 px", "168 px")),
        ("length", {"frame_count": 900}, ("100 frames", "900 frames")),
        ("codec", {"codec": "mpeg4"}, ("h264", "mpeg4")),
        ("bit rate", {"bits_per_second": 9000}, ("5 kbit/s", "9 kbit/s")),
        ("missing faces", {"sampled_frames": 8}, ("0%", "50%")),
        ("people", {"people": 2}, ("1", "2")),
        ("brightness", {"images": create_checkerboard(140, 10)}, ("90", "140")),
        ("sharpness", {"images": create_checkerboard(90, 20)}, ("80.0", "160.0")),
        ("face size", {}, ("100 px", "200 px")),
        ("crop outside the frame", {}, ("0%", "24%")),
    ],
)
def test_only_the_differing_feature_is_flagged(feature, fields, typical, tmp_path):
    defaults = {"images": create_checkerboard(90, 10), "bits_per_second": 5000}
    reals = [make_synthetic_video(f"r{index}.mp4", **defaults) for index in range(8)]
    fakes = [make_synthetic_video(f"f{index}.mp4", label=1, **defaults | fields) for index in range(8)]
    for fake in fakes:
        fake.rows["box"] *= 1 + (feature == "face size")
        fake.rows["affine"][:, 0, 2] = 8 * (feature == "crop outside the frame")
    store = write_store(tmp_path / "store", reals + fakes)
    by_feature = {shortcut["feature"]: shortcut for shortcut in run_info(store)["shortcuts"]}
    shortcut = by_feature.pop(feature)
    assert (shortcut["auc"], shortcut["flagged"]) == (1, True)
    assert (shortcut["real"], shortcut["fake"]) == typical
    assert {name: (s["auc"], s["flagged"]) for name, s in by_feature.items()} == dict.fromkeys(
        by_feature, (0.5, False)
    )
    assert (
        f"Shortcut: {feature} alone predicts the label with an AUC of 1.00" in run_ffkit("info", store).stdout
    )


def describe_shortcuts(path, videos):
    return {
        shortcut.feature: shortcut for shortcut in describe_store(Store(write_store(path, videos))).shortcuts
    }


BORDERS = {
    "pillarbox": (lambda y, x: (x < 4) | (x >= 28), "25%"),
    "letterbox": (lambda y, x: (y < 2) | (y >= 30), "12%"),
    "rotated": (lambda y, x: x + y // 8 < 4, "8%"),
}


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize(("label", "level"), [(1, 0), (0, 16)])
def test_black_borders_in_one_class_are_flagged(border, label, level, tmp_path):
    is_border, fraction = BORDERS[border]
    images = [create_checkerboard(90, 10), create_checkerboard(90, 10)]
    images[label][:, is_border(*np.indices((32, 32)))] = level
    videos = [make_synthetic_video(f"{n}.mp4", label=n % 2, images=images[n % 2]) for n in range(16)]
    shortcuts = describe_shortcuts(tmp_path / "store", videos)
    assert [feature for feature, shortcut in shortcuts.items() if shortcut.flagged] == ["black borders"]
    shortcut = shortcuts["black borders"]
    assert (shortcut.auc, (shortcut.real, shortcut.fake)[label]) == (1, fraction)


def test_padding_and_interior_black_are_not_borders(tmp_path):
    videos = [
        make_synthetic_video(f"{n}.mp4", label=n % 2, images=create_checkerboard(90, 10)) for n in range(16)
    ]
    for fake in videos[1::2]:
        fake.rows["affine"][:, 0, 2] = 4
        fake.images[:, :, :4] = fake.images[:, 12:20, 12:20] = 0
    shortcuts = describe_shortcuts(tmp_path / "store", videos)
    assert (shortcuts["black borders"].auc, shortcuts["crop outside the frame"].auc) == (0.5, 1)


def test_small_stores_have_no_false_positives(tmp_path):
    high_auc_count, flagged_count = 0, 0
    for trial in range(20):
        videos = [
            make_synthetic_video(f"{trial}-{n}.mp4", label=n % 2, faces=1, size=8) for n in range(4 + trial)
        ]
        shortcuts = describe_store(
            Store(write_store(tmp_path / str(trial), videos, videos_per_shard=30))
        ).shortcuts
        assert all(s.interval[0] <= s.auc <= s.interval[1] for s in shortcuts)
        high_auc_count += any(s.auc >= 0.7 for s in shortcuts)
        flagged_count += any(s.flagged for s in shortcuts)
    assert high_auc_count > 5
    assert flagged_count == 0


def test_several_people_and_interlacing_are_reported(tmp_path):
    videos = [
        make_synthetic_video("known.mp4", label=1, people=2, altered=(1,)),
        make_synthetic_video("unknown.mp4", label=1, people=2),
        make_synthetic_video("tv.mp4", interlaced=True),
    ]
    for video in videos[:2]:
        video.rows["track"] = (0, 0, 1, 1)
    store = write_store(tmp_path / "store", videos)
    assert [row["several_people"] for row in run_info(store)["coverage"]] == [0, 2]
    assert all(
        line in run_ffkit("info", store).stdout for line in ("Interlaced: 1 ", "Excluded from training: 1 ")
    )
    doubtful = json.loads(run_ffkit("preview", store, "--json").stdout)["doubtful"]
    assert doubtful == {"Several people": ["unknown.mp4", "known.mp4"], "Interlaced videos": ["tv.mp4"]}


lengths = st.lists(st.integers(1, 5), min_size=1, max_size=6)


@settings(max_examples=15)
@given(lengths, lengths)
def test_auc_equals_pairwise_count(reals, fakes):
    videos = [
        make_synthetic_video(f"{label}-{index}.mp4", label=label, faces=1, size=8, frame_count=length)
        for label, values in enumerate((reals, fakes))
        for index, length in enumerate(values)
    ]
    with tempfile.TemporaryDirectory() as directory:
        shortcuts = describe_store(Store(write_store(Path(directory), videos, videos_per_shard=12))).shortcuts
    auc = (
        sum((fake > real) + (fake == real) / 2 for real in reals for fake in fakes) / len(reals) / len(fakes)
    )
    assert next(s.auc for s in shortcuts if s.feature == "length") == pytest.approx(max(auc, 1 - auc))


def test_single_class_and_missing_lists_are_reported(tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("a.mp4", splits={"grouped": "train"})])
    report = run_info(store)
    assert (report["shortcuts"], report["unavailable_schemes"]) == ([], ["official", "paper"])
    assert "No official split" in run_ffkit("info", store).stdout


def test_damaged_row_error_names_the_shard(tmp_path):
    store = write_store(tmp_path / "store", [make_synthetic_video("a.mp4", faces=1)])
    shard = next(store.glob("*.h5"))
    rows = Store(store).read_rows(Store(store).videos[0])
    flip_byte(shard, shard.read_bytes().index(rows.tobytes()))
    assert shard.name in run_ffkit("info", store, status=1).stderr
