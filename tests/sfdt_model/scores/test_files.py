"""Reading and writing score files, and `ffkit score`."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given

from sfdt_model import read_scores, summarise, write_scores
from tests.sfdt_model.scores.support import make_videos, score_lists
from tests.sfdt_model.support import run_ffkit_json
from tests.support import run_ffkit

CLEAN = """video,label,score,method
000.mp4,0,0.1,real
000.mp4,0,0.3,real
001.mp4,0,0.6,real
000_001.mp4,1,0.9,Deepfakes
000_001.mp4,1,0.7,Deepfakes
000_001.mp4,1,0.4,FaceSwap
"""


def run_score(text, *options, status=0):
    Path("scores.csv").write_bytes(text.encode())
    return (
        run_ffkit("score", "scores.csv", *options, status=status).stderr
        if status
        else run_ffkit_json("score", "scores.csv", *options)
    )


@given(score_lists, score_lists)
def test_scores_round_trip_in_any_order(reals, fakes):
    videos = make_videos([*reals, []], fakes)
    write_scores("scores.csv", videos[::-1])
    restored = read_scores("scores.csv")
    assert [video.video for video in restored] == [video.video for video in videos[::-1]]
    assert summarise(restored, resamples=10) == summarise(videos, resamples=10)
    assert "\n=" not in Path("scores.csv").read_text()


def test_equal_names_under_two_methods_are_two_videos():
    metrics = run_score(CLEAN)
    assert (metrics["video"]["count"], metrics["frame"]["count"]) == (4, 6)
    assert (metrics["video"]["auc"], metrics["video"]["accuracy"]) == (0.75, 0.5)
    assert {name: part["video"]["auc"] for name, part in metrics["methods"].items()} == {
        "Deepfakes": 1,
        "FaceSwap": 0.5,
    }
    assert "FaceSwap" in run_ffkit("score", "scores.csv").stdout


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(";0.", ";0,"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("0.7,Deepfakes", "0.7,DeepFakes"),
        "My results\n\n" + CLEAN.replace("\n001", "\n,,,\n001"),
        CLEAN.replace("video,label,score", "Filename, Label, Probability"),
        CLEAN.replace(",0,", ",REAL,").replace(",1,", ",1.0,"),
        CLEAN.replace("0.9", "90%").replace("0.1", "1E-01"),
    ],
)
def test_spreadsheet_formats_give_same_metrics(content):
    assert run_score(content) == run_score(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "video, label and score"),
        ("video,label,score\n", "no rows"),
        ("video,label,guess\na,1,0.5\n", "Name its column score"),
        ("video,label,pred,prob\na,1,1,0.5\n", "prob, pred. Select one with --score-column"),
        ("video,label,score\na,1\nb,0,0.5\n", "line 2"),
        (CLEAN.replace("0.6", "nan"), "line 4: the score 'nan'"),
        (CLEAN.replace("001.mp4,0", "001.mp4,2"), "line 4: unknown label '2'"),
        (CLEAN.replace("000.mp4,0,0.3", "000.mp4,1,0.3"), "line 3: 000.mp4 is fake here"),
        (CLEAN.replace("\n001.mp4", "\n"), "line 4 names no video"),
        (CLEAN.replace("0.9", "3.5"), "--threshold"),
        ("video,label,score\na,,0.5\n", "nothing to measure"),
    ],
)
def test_invalid_file_error_names_cause(content, message):
    assert message in run_score(content, status=2)


def test_logits_accept_threshold():
    assert run_score("video,label,score\na,0,-2\nb,1,0.2\n", "--threshold", 0)["video"]["accuracy"] == 1


def test_single_class_gives_only_accuracy_and_warns():
    metrics = run_score("video,label,score\na,1,0.2\nb,1,0.9\n")
    assert (metrics["video"]["accuracy"], metrics["video"]["auc"]) == (0.5, None)
    assert "need both classes" in run_ffkit("score", "scores.csv").stderr


def run_without_torch(*arguments):
    program = "import sys; sys.modules.update(torch=None, sklearn=None); from ffkit.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


def test_score_runs_without_torch_and_other_commands_name_the_extra():
    Path("scores.csv").write_text(CLEAN)
    assert "75.00" in run_without_torch("score", "scores.csv").stdout
    for command in (["train"], ["eval", "run"], ["predict", "run", "scores.csv"]):
        result = run_without_torch(*command)
        assert result.returncode == 1
        assert (
            result.stderr == "Error: This needs torch, which is not installed. "
            'In ffkit\'s clone, run: pip install -e ".[train]"\n'
        )


def test_duplicate_frame_is_an_error():
    """FaceForensics++ gives every method's fake the same name."""
    content = "video,frame,label,score\n000,0,0,0.1\n000_003,0,1,0.9\n000_003,0,1,0.2\n"
    assert "000_003 has a frame more than once" in run_score(content, status=2)
    run_score(CLEAN)
    assert not run_ffkit("score", "scores.csv").stderr


def test_numeric_labels_that_contradict_directories_are_rejected():
    Path("s.csv").write_text("video,label,score\nreal/a.mp4,1,0.1\nfake/b.mp4,0,0.9\n")
    assert (
        "the label 1 means fake, but the video is real/a.mp4" in run_ffkit("score", "s.csv", status=2).stderr
    )
    Path("s.csv").write_text("video,label,score\nfirst/a.mp4,1,0.1\nsecond/b.mp4,0,0.9\n")
    assert "real videos score higher" in run_ffkit("score", "s.csv").stderr


def test_people_in_same_frame_do_not_warn():
    Path("s.csv").write_text("video,label,frame,track,score\na,1,0,left,0.1\na,1,0,right,0.8\nb,0,0,,0.48\n")
    assert not run_ffkit("score", "s.csv").stderr
    assert run_ffkit_json("score", "s.csv")["video"]["auc"] == 1
