"""Which columns of a score file are the label, the score and the video's identity."""

import pytest

from tests.sfdt_model.scores.support import write_table
from tests.sfdt_model.support import run_ffkit_json
from tests.support import run_ffkit

LABELS, SCORES = (0, 1, 0, 1), (0.1, 0.3, 0.6, 0.9)  # AUC 0.75
VERDICTS, CONFIDENCES = (0, 0, 1, 1), (0.9, 0.7, 0.6, 0.9)


def write_columns(**columns):
    return write_table(",".join(["video", *columns]), zip("abcd", *columns.values(), strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"pred": (1, 1, 1, 1), "prob_fake": SCORES},
        {"prediction": VERDICTS, "probability": SCORES},
        {"score": VERDICTS, "fake_score": SCORES},
        {"prob_real": SCORES[::-1], "prob_fake": SCORES},
        {"logit": (-2.2, -0.8, 0.4, 2.2), "score": SCORES},
        {"score": SCORES, "face_confidence": CONFIDENCES, "predicted_label": VERDICTS, "is_male": VERDICTS},
        {"score": SCORES, "ground_truth": ("real", "fake") * 2, "is_real": (1, 0, 1, 0)},
    ],
)
def test_unambiguous_score_column_is_selected(columns):
    metrics = run_ffkit_json("score", write_columns(label=LABELS, **columns))["video"]
    assert (metrics["auc"], metrics["accuracy"]) == (0.75, 0.5)


@pytest.mark.parametrize(
    ("name", "other_name", "other_values"),
    [
        ("prob_fake", "score", CONFIDENCES),
        ("score_a", "score_b", CONFIDENCES),
        ("xception", "pred", VERDICTS),
    ],
)
def test_ambiguous_score_column_requires_option(name, other_name, other_values):
    path = write_columns(label=LABELS, **{other_name: other_values, name: SCORES})
    error = run_ffkit("score", path, status=2).stderr
    assert all(text in error for text in (name, other_name, "--score-column"))
    assert run_ffkit_json("score", path, "--score-column", name.upper())["video"]["auc"] == 0.75


@pytest.mark.parametrize("name", ["confidence", "prob", "score"])
def test_confidence_of_predicted_class_is_not_a_score(name):
    path = write_columns(label=LABELS, pred=VERDICTS, **{name: CONFIDENCES})
    assert "--score-column" in run_ffkit("score", path, status=2).stderr


@pytest.mark.parametrize("name", ["ground_truth", "y_true", "is_fake", "annotation"])
def test_label_that_may_be_the_verdict_requires_option(name):
    path = write_columns(label=("real", "real", "fake", "fake"), score=SCORES, **{name: LABELS})
    for command in (("score", path), ("compare", path, path)):
        assert (
            f"label and {name}. Select the ground truth with --label-column"
            in run_ffkit(*command, status=2).stderr
        )
    assert run_ffkit_json("score", path, "--label-column", name)["video"]["auc"] == 0.75
    assert run_ffkit_json("compare", path, path, "--label-column", name)["video"]["auc"]["a"] == 0.75
    assert "--label-column is absent" in run_ffkit("score", path, "--label-column", "absent", status=2).stderr


def write_shared_names(column, values):
    rows = [("a.mp4", values[0], 0, 0.4), ("b.mp4", values[1], 1, 0.9), ("b.mp4", values[2], 1, 0.3)]
    return write_table(f"video,{column},label,score", rows)


@pytest.mark.parametrize(
    ("column", "values", "methods"),
    [
        ("manipulation", ("original", "DF", "NT"), ["DF", "NT"]),
        ("fake_type", ("", "DF", "NT"), ["DF", "NT"]),
        ("quality", ("c23", "c23", "c40"), ["fake"]),
        ("path", ("youtube/a.mp4", "DF/b.mp4", "NT/b.mp4"), ["fake"]),
        ("path", ("youtube/a/0.png", "DF/b/0.png", "NT/b/0.png"), ["fake"]),
    ],
)
def test_videos_of_one_name_stay_separate(column, values, methods):
    summary = run_ffkit_json("score", write_shared_names(column, values))
    assert (summary["video"]["count"], summary["video"]["auc"], list(summary["methods"])) == (3, 0.5, methods)


@pytest.mark.parametrize(("column", "values"), [("origin", ("web", "DF", "NT")), ("crf", (23, 23, 40))])
def test_unknown_column_that_varies_within_a_video_is_an_error(column, values):
    assert (
        f"line 4: the column {column} of b.mp4"
        in run_ffkit("score", write_shared_names(column, values), status=2).stderr
    )


@pytest.mark.parametrize(
    ("column", "values"),
    [("idx", (0, 0, 1)), ("frame_name", ("x", "x", "y")), ("generator", ("", "DF", "\uff44f"))],
)
def test_per_frame_columns_and_spellings_do_not_split_videos(column, values):
    assert run_ffkit_json("score", write_shared_names(column, values))["video"]["count"] == 2
