"""Synthetic scores."""

from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from sfdt_model import VideoScores

score_values = st.sampled_from([0, 0.25, 0.5, 0.75, 1]) | st.floats(0, 1)


score_lists = st.lists(st.lists(score_values, min_size=1, max_size=4), min_size=1, max_size=8)


def make_videos(reals, fakes):
    labelled = [(0, scores) for scores in reals] + [(1, scores) for scores in fakes]
    return [
        VideoScores(
            video=f"={number}.mp4",
            label=label,
            frames=list(range(len(scores))),
            scores=np.array(scores, float),
        )
        for number, (label, scores) in enumerate(labelled)
    ]


def make_groups(scores, *, methods=("swap",), grouped=True):
    """`scores` is groups x videos x faces. Each group's first video is real."""
    return [
        VideoScores(
            video=f"{method}/{group}.mp4",
            label=int(method != "real"),
            method=method,
            group=f"g{group}" * grouped,
            frames=range(len(faces)),
            scores=faces,
        )
        for group, videos in enumerate(1 / (1 + np.exp(-scores)))
        for method, faces in zip(("real", *methods), videos, strict=True)
    ]


def sample_logits(rng, groups, gap=1.0, faces=1):
    return rng.normal(size=(groups, 2, faces)) + np.array([[-gap / 2], [gap / 2]])


def write_table(header, rows, path="scores.csv"):
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path
