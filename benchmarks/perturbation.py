"""CPU time of the perturbations at 720p: `python -m benchmarks.perturbation`."""

import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.clips import prepare_videos
from benchmarks.measuring import create_scratch_directory, create_symlink_tree, describe_hardware, time_ffkit
from ffkit.media import Frame
from ffkit.perturb import LEVELS, PAPER_KINDS, Variant, perturb_image
from ffkit.perturb.video_faces import crop_perturbed_frame
from ffkit.store import Store
from ffkit.video import sample_frames
from tests.perturb.reference import perturb_reference, warp_frame

COPY_COUNT = 5  # of each video; the 25 variants of one take 157 MB
SIZE = 256

type Implementation = Callable[[np.ndarray, np.ndarray, Variant], np.ndarray]
IMPLEMENTATIONS: dict[str, Implementation] = {
    "reference, full frame": lambda rgb, affine, variant: warp_frame(
        perturb_reference(rgb, *variant), affine, SIZE
    ),
    "ffkit, full frame": lambda rgb, affine, variant: warp_frame(perturb_image(rgb, *variant), affine, SIZE),
    "ffkit, face region": lambda rgb, affine, variant: next(
        crop_perturbed_frame(Frame(0, rgb), affine, SIZE, [variant], 0, "")
    ),
}


def compare_commands(directory: Path) -> Store:
    tree, store = (
        create_symlink_tree(directory / "videos", prepare_videos("ffpp"), COPY_COUNT),
        directory / "clean",
    )
    commands = {
        "extract": ("extract", "--dataset", "folder", "--root", tree, "--out", store, "--face", "track"),
        "perturb --kind all": ("perturb", store, "--kind", "all"),
    }
    seconds = {name: time_ffkit(*command, "--workers", 1).cpu_seconds for name, command in commands.items()}
    clean = Store(store)
    print(f"{len(clean.videos)} videos, {clean.face_count} faces")
    for name, elapsed in seconds.items():
        print(f"{name:22}{elapsed / len(clean.videos):7.3f} s per video{elapsed / seconds['extract']:7.2f}x")
    return clean


def compare_kinds(clean: Store) -> None:
    """Time the path from an RGB frame to its perturbed crop, for each distinct video's first face."""
    faces = [
        (sample_frames(video.path, 1).frames[0], clean.read_rows(video)["affine"][0])
        for video in clean.videos
        if video.id.startswith("real/000-")
    ]
    print(f"{'ms per frame':22}{''.join(f'{kind:>11}' for kind in (*PAPER_KINDS, 'total'))}")
    totals = []
    for name, perturb in IMPLEMENTATIONS.items():
        costs = [measure_frame_ms(perturb, kind, faces) for kind in PAPER_KINDS]
        totals.append(sum(costs))
        cells = "".join(f"{cost:11.2f}" for cost in (*costs, totals[-1]))
        print(f"{name:22}{cells}{totals[0] / totals[-1]:7.1f}x")


def measure_frame_ms(perturb: Implementation, kind: str, faces: list[tuple[np.ndarray, np.ndarray]]) -> float:
    perturb(*faces[0], Variant(kind))  # warm-up: builds any lookup table
    start = time.process_time()
    for frame, affine in faces:
        for level in LEVELS:
            perturb(frame, affine, Variant(kind, level))
    return 1000 * (time.process_time() - start) / len(faces) / len(LEVELS)


if __name__ == "__main__":
    print(describe_hardware())
    cv2.setNumThreads(1)
    # Idle BLAS threads spin, which would count against the reference.
    with create_scratch_directory("perturbation") as directory, threadpool_limits(1):
        compare_kinds(compare_commands(directory))
