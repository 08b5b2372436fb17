"""Slices by a column of a score file or of a metadata file."""

from pathlib import Path

import numpy as np
import pytest

from sfdt_model import score_file
from tests.sfdt_model.scores.support import write_table
from tests.sfdt_model.support import run_ffkit_json
from tests.support import require_module, run_ffkit

LABELS = np.arange(240) % 2
SITES = np.repeat(["north", "=south", "west"], 80)
SCORES = np.random.default_rng(0).uniform(0, 0.55, 240) + 0.3 * LABELS + 0.15 * (SITES == "west")
NAMES = [f"clips/{index}x.mp4" for index in range(240)]
ROWS = list(zip(NAMES, LABELS, SCORES, strict=True))


@pytest.mark.parametrize("column", ["Site", "skin_type", "confidence_group"])
def test_slices_match_scikit_learn(column):
    reference = require_module("sklearn.metrics")
    write_table(f"video,label,score,{column}", [(*row, site) for row, site in zip(ROWS, SITES, strict=True)])
    result = run_ffkit_json("score", "scores.csv", "--by", column)
    assert list(result["methods"]) == ["fake"] and list(result["slices"][column]) == sorted(set(SITES))
    rates = []
    for site, part in result["slices"][column].items():
        labels, scores = LABELS[site == SITES], SCORES[site == SITES]
        rates.append(np.mean(scores[labels == 0] >= 0.5))
        assert part["video"]["auc"] == pytest.approx(reference.roc_auc_score(labels, scores))
        assert part["video"]["intervals"]["fpr"][0] < part["video"]["fpr"] == pytest.approx(rates[-1])
    gap = result["fpr_gaps"][column]
    assert gap["highest"] == "west" and gap["interval"][0] < gap["gap"] == pytest.approx(np.ptp(rates))


def test_metadata_file_gives_same_slices_as_column():
    write_table("video,label,score,site", [(*row, site) for row, site in zip(ROWS, SITES, strict=True)])
    expected = score_file("scores.csv", by="site")
    rows = [f"C:\\data\\clips\\{i}x; {site.upper() if i % 3 else site}" for i, site in enumerate(SITES)]
    Path("meta.csv").write_text("\r\n".join(["Participants", "File;Site", *rows[::-1]]), "utf-16")
    assert score_file(write_table("video,label,score", ROWS), metadata="meta.csv", by="site") == expected


def test_spellings_of_number_form_one_slice():
    ages = ("20", "20.0", "2.0E+01", "\uff12\uff10", "NaN", "#N/A")
    write_table("video,label,score,age", [(*row, age) for row, age in zip(ROWS, ages, strict=False)])
    result = score_file("scores.csv", by="age")
    assert (list(result.slices["age"]), result.videos_without_value) == (["20"], {"age": 2})


def test_videos_without_value_are_counted():
    write_table("video,label,score", ROWS)
    write_table("video,site", [(NAMES[0], "north"), (NAMES[1], "south"), (NAMES[2], "")], "meta.csv")
    output = run_ffkit("score", "scores.csv", "--metadata", "meta.csv", "--by", "site").stdout
    assert "Videos without a value of site: 238" in output and "largest gap" not in output


@pytest.mark.parametrize(
    ("rows", "by", "message"),
    [
        ([("real/0.mp4", "a"), ("real/0.mp4", "b")], "site", "rows with different values"),
        ([("0.mp4", "a")], "site", "matches both real/0.mp4 and fake/0.mp4"),
        ([("other.mp4", "a")], "site", "names none of the 2 videos"),
        ([("", "a")], "site", "names no video"),
        ([("real/0.mp4", "a")], "age", "video and age"),
        ([], "site", "no row of meta.csv"),
    ],
)
def test_ambiguous_metadata_is_rejected(rows, by, message):
    write_table("video,label,score", [("real/0.mp4", 0, 0.1), ("fake/0.mp4", 1, 0.9)])
    write_table("video,site", rows, "meta.csv")
    assert message in run_ffkit("score", "scores.csv", "--metadata", "meta.csv", "--by", by, status=2).stderr


def test_column_must_exist_and_be_constant_within_video():
    write_table("video,label,score,age", [("a", 0, 0.1, ""), ("a", 0, 0.1, 20), ("a", 0, 0.2, 30)])
    assert "is 30 here, and 20" in run_ffkit("score", "scores.csv", "--by", "age", status=2).stderr
    assert "has only the columns" in run_ffkit("score", "scores.csv", "--by", "site", status=2).stderr
