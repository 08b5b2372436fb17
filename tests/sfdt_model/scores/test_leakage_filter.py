"""`ffkit score` with stores."""

import csv
import json
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from tests.sfdt_model.support import make_marked_video, make_marked_videos
from tests.stores import write_store
from tests.support import run_ffkit


def run_score(videos, *options, status=0):
    with Path("external.csv").open("w", newline="") as file:
        rows = [(faces.video.id, faces.video.label, 0.2 + 0.6 * faces.video.label) for faces in videos]
        csv.writer(file).writerows([("video", "label", "score"), *rows])
    return run_ffkit("score", "external.csv", *options, "--json", status=status)


def test_score_excludes_training_overlap():
    training = [
        video for split in ("train", "val", "test") for video in make_marked_videos(split, 1, dataset="ffpp")
    ]
    derived = [
        make_marked_video(
            f"derived/{split}.mp4", 1, "test", dataset="deeperforensics", target=f"ffpp/{split}0"
        )
        for split in ("train", "val", "test")
    ]
    stores = write_store(Path("training"), training), write_store(Path("derived"), derived)

    def count_excluded(videos, *options):
        return json.loads(run_score(videos, *options).stdout)["overlap"]["left_out"]

    assert count_excluded(derived, "derived", "--trained-on", "training") == 2
    assert count_excluded(derived, "derived", "--trained-on", "training:train") == 1
    assert count_excluded(derived, "derived", "--trained-on", "none") == 0
    assert count_excluded(training + derived, *stores, "--trained-on", "FF++") == 6
    # A published test split keeps the targets that it shares with training, regardless of the file's other videos.
    shared = [*training, make_marked_video("shares.mp4", 1, "test", dataset="ffpp", target="ffpp/train0")]
    assert count_excluded(shared, write_store(Path("shared"), shared), "--trained-on", "training") == 4
    write_store(
        Path("c40"),
        c40 := [
            replace(faces, video=structs.replace(faces.video, digest=f"c40{index}"))
            for index, faces in enumerate(training)
        ],
    )
    assert count_excluded(c40, "c40", "--trained-on", "training") == 4
    for options, message in (
        (["derived"], "Specify what the detector was trained on"),
        (["--trained-on", "ffpp"], "requires the store"),
        (["training", "--trained-on", "ffpp"], "in none of the stores"),
        (["derived", "--trained-on", "ffp"], "neither a store nor a dataset"),
        (["derived", "--trained-on", "training:training"], "names no split"),
        (["derived", "--trained-on", "ffpp"], "so they count as seen"),
    ):
        assert message in run_score(derived, *options, status=2).stderr


def test_score_and_compare_count_missing_test_videos():
    videos = make_marked_videos("test", 3, dataset="ffpp")
    store = write_store(Path("store"), videos + make_marked_videos("train", 1, dataset="ffpp"))
    run_score(videos[:5])
    Path("external.csv").rename("a.csv")
    assert json.loads(run_score(videos[:4], store, "--trained-on", "ffpp").stdout)["missing_test_videos"] == 2
    assert "the file lacks: 2" in run_ffkit("score", "external.csv", store, "--trained-on", "ffpp").stdout
    assert "A lacks 1 and B lacks 2" in run_ffkit("compare", "a.csv", "external.csv", store).stdout
