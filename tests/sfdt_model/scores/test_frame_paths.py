"""Score files with one image path per row."""

import pytest

from tests.sfdt_model.scores.support import write_table
from tests.sfdt_model.support import run_ffkit_json
from tests.support import run_ffkit

FRAME_SCORES = {0: (0.1, 0.2, 0.6), 1: (0.4, 0.8, 0.9)}  # separable only by video


def make_rows(pattern, video_count):
    return [
        (
            pattern.format(
                kind=("real", "fake")[video % 2], video=video, frame=frame, index=3 * video + frame
            ),
            video % 2,
            score,
        )
        for video in range(video_count)
        for frame, score in enumerate(FRAME_SCORES[video % 2])
    ]


@pytest.mark.parametrize(
    ("pattern", "video_count"),
    [
        ("set/frames/id{video}_0000/{frame:03}.png", 2),
        ("{kind}/clip{video}_frame{frame}.jpg", 4),
        ("C:\\data\\{kind}\\{video:03}\\{frame}_0.PNG", 8),
        ("{kind}/000_{video:03}_{frame:04}.png", 8),
        ("clip{video}-{frame}.jpg", 8),
    ],
)
def test_frames_are_grouped_into_videos(pattern, video_count):
    summary = run_ffkit_json("score", write_table("path,label,score", make_rows(pattern, video_count)))
    assert (summary["video"]["count"], summary["video"]["auc"]) == (video_count, 1)
    assert summary["frame"]["count"] == 3 * video_count


@pytest.mark.parametrize(
    "pattern",
    ["{kind}/{index}.png", "{kind}/img_{index}.jpg", "{index}.png", "set{video}/{kind}/{frame}.png"],
)
def test_stills_stay_separate(pattern):
    assert (
        run_ffkit_json("score", write_table("path,label,score", make_rows(pattern, 8)))["video"]["count"]
        == 24
    )


def test_ambiguous_images_require_video_column():
    rows = make_rows("source{video}/{frame}.png", 4)
    assert (
        "may be a still or a frame"
        in run_ffkit("score", write_table("path,label,score", rows), status=2).stderr
    )
    path = write_table("video,path,label,score", [(row[0], *row) for row in rows])
    assert run_ffkit_json("score", path)["video"]["count"] == 12
