"""Checks that `sfdt-nano` learns true labels and not shuffled ones: `python -m benchmarks.learning`.

The fakes are simple blends from `swaps.py`. The metrics are an end-to-end check of extraction, training and
evaluation, and do not measure accuracy on real deepfakes.
"""

import argparse
import os
import time
from pathlib import Path

import torch

from benchmarks.clips import SHARED_ROOT, WORK_ROOT
from benchmarks.measuring import create_scratch_directory, describe_hardware
from benchmarks.swaps import CLIPS_BY_SPLIT, FRAMES_PER_VIDEO, make_dataset
from ffkit.cli.output import log_to_stderr, print_table
from ffkit.datasets import scan_dataset
from ffkit.extract import extract, make_settings
from sfdt_model import Compute, ModelSpec, TrainSettings, evaluate, load_run, train

# Tuned on the validation split. A few thousand faces need smaller batches than the paper's to get enough steps.
SETTINGS = {"model": ModelSpec(name="sfdt-nano"), "epochs": 2, "batch_size": 16, "schedule": "cosine"}


def extract_swaps() -> Path:
    os.environ.setdefault("FFKIT_MODELS", str(SHARED_ROOT / "models"))
    videos = scan_dataset("folder", make_dataset(WORK_ROOT / "learning/videos")).videos
    return extract(videos, WORK_ROOT / "learning/store", make_settings(frames=FRAMES_PER_VIDEO)).path


def train_and_test(store: Path, run: Path, seed: int) -> tuple[object, ...]:
    settings = TrainSettings(**SETTINGS, seed=seed, shuffle_labels=run.name == "shuffled")
    start = time.perf_counter()
    train(store, run, settings, Compute(device="cpu"))
    seconds = round(time.perf_counter() - start)
    evaluation = evaluate(load_run(run, "cpu"), store)
    low, high = evaluation.video.intervals["auc"]
    video_auc = f"{evaluation.video.auc:.3f} ({low:.3f}-{high:.3f})"
    return run.name, seconds, evaluation.video.count, video_auc, f"{evaluation.frame.auc:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the training seed")
    seed = parser.parse_args().seed
    log_to_stderr()
    store = extract_swaps()
    with create_scratch_directory("learning/runs") as runs:
        rows = [train_and_test(store, runs / labels, seed) for labels in ("true", "shuffled")]
    print(f"{describe_hardware()}; torch {torch.__version__} with {torch.get_num_threads()} threads")
    print("People:", ", ".join(f"{len(clips)} in {split}" for split, clips in CLIPS_BY_SPLIT.items()))
    print_table(("labels", "training seconds", "test videos", "video AUC (95%)", "frame AUC"), rows)


if __name__ == "__main__":
    main()
