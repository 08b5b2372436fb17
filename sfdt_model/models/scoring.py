"""Run a detector on face crops, and return scores and features."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ffkit.core.errors import FfkitError, InputError
from ffkit.core.records import FAKE
from ffkit.store import FaceDataset, StoredVideo, VideoFaces, find_clip_starts, stabilise_clip
from ffkit.system.cuda import disable_tf32
from sfdt_model.hardware import explain_out_of_memory, limit_torch_threads
from sfdt_model.nn.adapted import TransformerDetector
from sfdt_model.nn.output import DetectorOutput
from sfdt_model.ranks import SINGLE_RANK, Ranks
from sfdt_model.scores.summary import VideoScores
from sfdt_model.stores import read_ahead

from .detector import get_clip_alignment, get_clip_length, run_detector, to_detector_input

FACES_PER_BATCH = {"cpu": 16, "cuda": 64}
MAX_PENDING_VIDEOS = 4
"""How many videos stay queued on the device while the host waits for an earlier one."""

type Crops = np.ndarray | Sequence[np.ndarray]
type VideoCrops = tuple[StoredVideo, Sequence[int] | np.ndarray, Crops]
"""A video, the frame indices of one person's faces, and those faces."""


class _PendingOutput(NamedTuple):
    """Host tensors that are valid once `copy_event` has completed."""

    logits: Tensor
    features: Tensor | None = None
    copy_event: torch.cuda.Event | None = None

    def wait_for_arrays(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the scores and features. The softmax is in fp64, as fp32 rounds confident scores to ties."""
        if self.copy_event is not None:
            self.copy_event.synchronize()
        if not self.logits.isfinite().all():
            raise FfkitError("The detector's logits are not finite. Train it with a lower `learning_rate`.")
        features = None if self.features is None else self.features.numpy().copy()  # frees pinned memory
        return self.logits.double().softmax(dim=1)[:, FAKE].numpy(), features


@dataclass(frozen=True)
class Scorer:
    model: nn.Module
    device: torch.device
    precision: str = field(default="fp32", kw_only=True)

    def score(self, crops: Crops) -> np.ndarray:
        """Score faces.

        Args:
            crops: RGB uint8, N x H x W x 3. For a clip detector, N x T x H x W x 3.

        Returns:
            N probabilities of being fake.
        """
        self.model.eval()
        return self._enqueue_crops(crops, with_features=False).wait_for_arrays()[0]

    def extract_features(self, crops: Crops) -> np.ndarray:
        """Compute the detector's features. A detector that returns none raises `InputError`.

        Args:
            crops: As for `score`.

        Returns:
            A float32 array with one row per crop.
        """
        self.model.eval()
        _, features = self._enqueue_crops(crops, with_features=True).wait_for_arrays()
        return np.zeros((0, 0), np.float32) if features is None else features

    def run_model(self, images: Tensor) -> DetectorOutput:
        """Run one forward pass in `precision`, regardless of the caller's TF32 and autocast settings."""
        with disable_tf32(), torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16"):
            return run_detector(self.model, images)

    @explain_out_of_memory()
    @limit_torch_threads()
    @torch.inference_mode()
    def _enqueue_crops(self, crops: Crops, *, with_features: bool) -> _PendingOutput:
        """Queue the upload, the forward passes and the download, without waiting for the device."""
        if not len(crops):
            return _PendingOutput(torch.zeros(0, 2))
        length, is_cuda = get_clip_length(self.model), self.device.type == "cuda"
        if length and np.shape(crops[0])[:-3] != (length,):
            raise InputError(f"`crops` must be clips, N x {length} x H x W x 3, got {np.shape(crops)}.")
        batch_size = max(1, FACES_PER_BATCH[self.device.type] // (length or 1))
        logits, features = [], []
        for start in range(0, len(crops), batch_size):
            pixels = torch.from_numpy(np.require(crops[start : start + batch_size], requirements=["C", "W"]))
            # An upload from pageable memory would wait for all queued kernels.
            images = to_detector_input(self.model, pixels.pin_memory() if is_cuda else pixels, self.device)
            output = self.run_model(images)
            logits.append(output.logits)
            if with_features:
                features.append(self._get_features(output))
        return _PendingOutput(
            torch.cat(logits).to("cpu", non_blocking=True),
            torch.cat(features).to("cpu", non_blocking=True) if with_features else None,
            torch.cuda.current_stream(self.device).record_event() if is_cuda else None,
        )

    def _get_features(self, output: DetectorOutput) -> Tensor:
        if output.features is None:
            raise InputError(
                f"{type(self.model).__name__} returns no features. Return `(logits, features)` with N x D "
                "features from its forward method, or set its `feature_layer`, or omit `features=True`."
            )
        return output.features.float()


def has_fp32_head(model: nn.Module) -> bool:
    """Return whether the last layer stays in fp32 under autocast. bf16 logits would often be equal."""
    return isinstance(model, TransformerDetector)


def get_model_inputs(model: nn.Module, faces: VideoFaces) -> tuple[np.ndarray, Crops]:
    """Return the store rows and crops to score: every face, or every clip with its middle face's row."""
    if not (length := get_clip_length(model)):
        return faces.rows, faces.images
    starts = find_clip_starts(faces.rows, length)
    samples = [
        {"image": image, "affine": row["affine"]} for image, row in zip(faces.images, faces.rows, strict=True)
    ]
    clips = (stabilise_clip(samples[start : start + length], get_clip_alignment(model)) for start in starts)
    middle_rows = faces.rows[np.array(starts, int) + length // 2]
    return middle_rows, [np.stack([face["image"] for face in clip]) for clip in clips]


def score_videos(
    scorer: Scorer, videos: Iterable[VideoFaces | VideoCrops], *, features: bool = False
) -> Iterator[VideoScores]:
    """Score videos. No batch mixes videos, so a video's scores do not depend on the others.

    Args:
        scorer: A loaded detector.
        videos: Results of `Store.read` or `extract_video`, or `(video, frames, crops)` for one person.
        features: Whether to also return each face's features.

    Returns:
        Each video's scores, in order.
    """
    pending: deque[tuple[VideoScores, _PendingOutput]] = deque()

    def finish_oldest() -> VideoScores:
        video, output = pending.popleft()
        scores, feature_rows = output.wait_for_arrays()
        return replace(video, scores=scores, features=feature_rows)

    scorer.model.eval()
    for faces in videos:
        if isinstance(faces, VideoFaces):
            rows, crops = get_model_inputs(scorer.model, faces)
            video, frames, tracks = faces.video, rows["frame"].tolist(), rows["track"].tolist()
        else:
            video, frames, crops, tracks = faces[0], np.asarray(faces[1]).tolist(), faces[2], []
        metadata = replace(VideoScores.from_stored_video(video), frames=frames, tracks=tracks)
        pending.append((metadata, scorer._enqueue_crops(crops, with_features=features)))
        if len(pending) > MAX_PENDING_VIDEOS:
            yield finish_oldest()
    while pending:
        yield finish_oldest()


def score_dataset(
    scorer: Scorer, faces: FaceDataset, ranks: Ranks = SINGLE_RANK, *, features: bool = False
) -> list[VideoScores]:
    """Score every stored face of the dataset's videos. Each rank scores its share, and gets all results."""

    def read_video(index: int) -> VideoFaces:
        video = faces.videos[index]
        return faces.get_store(index).read(video) if video.face_count else VideoFaces(video)

    indices = range(len(faces.videos))[ranks.get_slice(len(faces.videos))]
    disable = None if ranks.is_rank_zero else True
    results = score_videos(scorer, read_ahead(read_video, indices), features=features)
    progress = tqdm(results, "Scoring", len(indices), leave=False, unit="video", disable=disable)
    return [video for part in ranks.gather(list(progress)) for video in part]
