"""A small labelled dataset from the shared clips: real videos, and the same videos with a blended face swap.

The swap follows the first Deepfakes tools: another person's face at 64 px, aligned, matched in colour and
alpha-blended. A fake and its original have the same frames, framing, colour grade and encoder, so they differ only
in the face. No person, as target or as source, occurs in two splits.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.random import Generator

from benchmarks.clips import SHARED_ROOT
from benchmarks.scripts import YUNET
from ffkit.system.files import write_csv

CLIPS_BY_SPLIT = {
    "train": (
        *("grid_bbaf2n.mpg", "grid_brbk7n.mpg", "grid_lbax4n.mpg", "grid_lwbsza.mpg"),
        *("liveportrait_d9.mp4", "liveportrait_d13.mp4", "liveportrait_d14.mp4"),
        "pyfeat_WolfgangLanger_Pexels.mp4",
    ),
    "val": ("grid_lrwp9a.mpg", "grid_pwij3p.mpg", "liveportrait_s18.mp4"),
    "test": ("grid_lbbc2a.mpg", "grid_sbia1a.mpg", "liveportrait_d3.mp4", "pyfeat_face_noface.mov"),
}
PAIRS_PER_PERSON = {"train": 28, "val": 10, "test": 12}
FRAMES_PER_VIDEO = 8
MAX_CLIP_FRAMES = 240
VIDEO_SIZE = 256
SWAP_SIZE = 64
# Eyes, nose and mouth corners in the swapped patch.
PATCH_LANDMARKS = SWAP_SIZE * np.array([(0.32, 0.38), (0.68, 0.38), (0.5, 0.57), (0.35, 0.75), (0.65, 0.75)])


@dataclass(frozen=True)
class FaceFrame:
    image: np.ndarray
    landmarks: np.ndarray


def read_face_frames(clip: str) -> list[FaceFrame]:
    """Read every second frame that has a face, with the shorter side limited to 480 px."""
    face_detector = cv2.FaceDetectorYN.create(str(YUNET), "", (320, 320), score_threshold=0.8)
    face_frames = []
    with av.open(SHARED_ROOT / "data/faces" / clip) as container:
        for frame in itertools.islice(container.decode(video=0), 0, MAX_CLIP_FRAMES, 2):
            image = np.rot90(frame.to_ndarray(format="bgr24"), frame.rotation // 90)
            scale = min(1, 480 / min(image.shape[:2]))
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            face_detector.setInputSize(image.shape[1::-1])
            if (faces := face_detector.detect(image)[1]) is not None:
                face_frames.append(FaceFrame(image, faces[0, 4:14].reshape(5, 2)))
    return face_frames


def fit_similarity(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit the least-squares similarity transform from `points` to `targets`, as a 2 x 3 matrix."""
    factor, shift = np.polyfit(points @ [1, 1j], targets @ [1, 1j], 1)
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def extract_patch(frame: FaceFrame) -> np.ndarray:
    large = 4 * SWAP_SIZE
    to_large = fit_similarity(frame.landmarks, 4 * PATCH_LANDMARKS)
    aligned = cv2.warpAffine(frame.image, to_large, (large, large), borderMode=cv2.BORDER_REPLICATE)
    return cv2.resize(aligned, (SWAP_SIZE, SWAP_SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)


def swap_face(target: FaceFrame, source: FaceFrame) -> np.ndarray:
    ellipse = ((SWAP_SIZE / 2, 0.56 * SWAP_SIZE), (0.7 * SWAP_SIZE, 0.74 * SWAP_SIZE), 0)
    mask = cv2.ellipse(np.zeros((SWAP_SIZE, SWAP_SIZE), np.float32), ellipse, 1, cv2.FILLED)
    patch, replaced = extract_patch(source), extract_patch(target)
    patch += replaced[mask > 0].mean(axis=0) - patch[mask > 0].mean(axis=0)

    to_frame, size = fit_similarity(PATCH_LANDMARKS, target.landmarks), target.image.shape[1::-1]
    alpha = cv2.warpAffine(cv2.GaussianBlur(mask, (0, 0), 1.5), to_frame, size)[..., None]
    return alpha * cv2.warpAffine(patch, to_frame, size) + (1 - alpha) * target.image


def render_pair(target: list[FaceFrame], source: list[FaceFrame], rng: Generator) -> dict[str, list]:
    """Return consecutive real and fake frames that share a rng framing and colour grade."""
    targets = target[rng.integers(len(target) - FRAMES_PER_VIDEO) :][:FRAMES_PER_VIDEO]
    sources = source[rng.integers(len(source) - FRAMES_PER_VIDEO) :][:FRAMES_PER_VIDEO]
    landmarks = targets[0].landmarks
    zoom = rng.uniform(0.17, 0.22) * VIDEO_SIZE / np.ptp(landmarks[:, 1])
    framing = np.column_stack([zoom * np.eye(2), VIDEO_SIZE / 2 - zoom * landmarks.mean(axis=0)])
    gains, gamma = rng.uniform(0.8, 1.15, 3), rng.uniform(0.75, 1.3)

    def render_frame(image: np.ndarray) -> np.ndarray:
        image = image.clip(0, 255).astype(np.uint8)
        framed = cv2.warpAffine(image, framing, (VIDEO_SIZE, VIDEO_SIZE), borderMode=cv2.BORDER_REPLICATE)
        return (255 * gains * (framed / 255) ** gamma).clip(0, 255).astype(np.uint8)

    return {
        "real": [render_frame(frame.image) for frame in targets],
        "fake": [render_frame(swap_face(*pair)) for pair in zip(targets, sources, strict=True)],
    }


def encode_video(path: Path, images: list[np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=12, options={"crf": "23", "threads": "1"})
        stream.width = stream.height = VIDEO_SIZE
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        container.mux(stream.encode())


def write_split(root: Path, split: str) -> Iterator[tuple[str, str, str, str]]:
    people = {Path(clip).stem: read_face_frames(clip) for clip in CLIPS_BY_SPLIT[split]}
    rng = np.random.default_rng(list(CLIPS_BY_SPLIT).index(split))
    for name, target in people.items():
        sources = itertools.cycle([person for other, person in people.items() if other != name])
        for index in range(PAIRS_PER_PERSON[split]):
            for label, images in render_pair(target, next(sources), rng).items():
                path = f"{label}/{name}_{index:02d}.mp4"
                encode_video(root / path, images)
                yield path, label, split, name


def make_dataset(root: Path) -> Path:
    """Create a `folder` dataset with a `videos.csv` in `root`, unless it exists."""
    if not (root / "videos.csv").exists():
        rows = [row for split in CLIPS_BY_SPLIT for row in write_split(root, split)]
        write_csv(root / "videos.csv", ("path", "label", "split", "group"), rows)
    return root
