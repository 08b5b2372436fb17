"""Scores and features from Python."""

import numpy as np
import pytest

from ffkit.core.errors import InputError
from tests.sfdt_model.support import make_marked_video
from tests.support import require_module

torch = require_module("torch")

from sfdt_model import load_run, score_videos  # noqa: E402
from sfdt_model.models.scoring import MAX_PENDING_VIDEOS  # noqa: E402


class MeanColour(torch.nn.Module):
    input_size, mean, std = 32, (0, 0, 0), (1, 1, 1)

    def __init__(self, *, has_features):
        super().__init__()
        self.has_features = has_features

    def forward(self, images):
        colours = images.mean(dim=(2, 3))
        return (colours[:, 0], colours) if self.has_features else colours[:, 0]


def test_queued_videos_keep_their_scores_and_features():
    detector = load_run(MeanColour(has_features=True), "cpu")
    videos = [make_marked_video(f"{index}.mp4", index % 2, "test", faces=5 * index + 1) for index in range(7)]
    assert len(videos) > MAX_PENDING_VIDEOS + 1
    for faces, result in zip(videos, score_videos(detector, videos, features=True), strict=True):
        expected = faces.images.mean(axis=(1, 2)) / 255
        assert result.video == faces.video.id
        assert result.features == pytest.approx(expected, abs=1e-5)
        assert result.scores == pytest.approx(1 / (1 + np.exp(-expected[:, 0])), abs=1e-5)
        assert np.array_equal(detector.extract_features(faces.images), result.features)


def test_detector_without_features_is_an_error():
    detector, faces = load_run(MeanColour(has_features=False), "cpu"), make_marked_video("a.mp4", 0, "test")
    assert next(score_videos(detector, [faces])).features is None
    with pytest.raises(InputError, match="MeanColour returns no features"):
        detector.extract_features(faces.images)


def test_loading_and_scoring_preserve_torch_rng_state(finished_run):
    expected = torch.get_rng_state()
    load_run(finished_run, "cpu").score(np.zeros((1, 32, 32, 3), np.uint8))
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize(
    "crops", [torch.rand(2, 8, 8, 3), torch.zeros(2, 3, 8, 8).byte(), torch.zeros(8, 8, 3).byte()]
)
def test_invalid_crop_arrays_are_rejected(finished_run, crops):
    with pytest.raises(InputError, match="uint8 N x H x W x 3"):
        load_run(finished_run).score(crops.numpy())
