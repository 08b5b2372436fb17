"""How well training detects genuine deepfakes: `python -m benchmarks.detection --root DIR`.

Below DIR, it uses whichever of these samples it finds:

    Videos    FaceForensics++ c23 in its official layout, with the targets of `benchmarks.genuine_samples`
    Crops     face crops in train/ and test/, each with youtube/ and a directory per method

A run on Videos is also tested on CRF 40 copies and on generated faces. These are small samples, so no figure
compares with a published one. Stores and runs are kept, and a second call resumes.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks import genuine_samples
from benchmarks.clips import SHARED_ROOT, WORK_ROOT
from benchmarks.measuring import describe_hardware
from ffkit import FaceDataset, Store
from ffkit.cli.output import log_to_stderr, print_table
from ffkit.core.records import FAKE, REAL
from sfdt_model import ModelSpec, TrainSettings, load_run, train
from sfdt_model.models.scoring import score_dataset
from sfdt_model.runs.run import Detector
from sfdt_model.scores.summary import VideoScores, group_by_method, measure_videos, select_measurable_videos

BATCH_SIZE = 16
FACE_COUNTS = {"videos": 9_600, "reals": 9_600, "crops": 19_200}
MARKERS = {"videos": "original_sequences", "reals": "original_sequences", "crops": "train/youtube"}
HEADER = ("test", "fakes", "videos", "AUC (95%)", "reals flagged", "fakes flagged", "sharpness")


def prepare_stores(name: str, root: Path, options: argparse.Namespace) -> tuple[Path, dict[str, Path]]:
    """Return the store to train on, and the stores to test on by name."""
    if name == "crops":
        store = genuine_samples.extract_crops(root, options.work)
        return store, {"crops": store}
    tests = {
        "c23": genuine_samples.extract_videos(root, options.work),
        "CRF 40": genuine_samples.extract_compressed_videos(root, options.work),
    }
    if options.generated.is_dir():
        tests["generated"] = genuine_samples.extract_generated_faces(options.generated, options.work)
    return genuine_samples.extract_videos(root, options.work, reals_only=name == "reals"), tests


def correlate_with_sharpness(faces: FaceDataset, videos: list[VideoScores]) -> float:
    """Return the rank correlation of the real videos' scores with their faces' Laplacian variance."""
    scores = {video.video: video.score for video in videos if video.label == REAL}
    pairs = []
    for index, video in enumerate(faces.videos):
        if video.id in scores:
            greys = (
                cv2.cvtColor(face, cv2.COLOR_RGB2GRAY) for face in faces.get_store(index).read(video).images
            )
            centres = (
                grey[len(grey) // 4 : -len(grey) // 4, len(grey) // 4 : -len(grey) // 4] for grey in greys
            )
            pairs.append(
                (scores[video.id], np.mean([cv2.Laplacian(grey, cv2.CV_32F).var() for grey in centres]))
            )
    return np.corrcoef(np.argsort(np.argsort(pairs, axis=0), axis=0).T)[0, 1]


def measure_store(run: Detector, name: str, store: Path) -> Iterator[tuple[object, ...]]:
    """Yield a row for all fakes and one per method. Videos are flagged at the run's threshold."""
    faces = FaceDataset(store, "test")
    videos = select_measurable_videos(score_dataset(run, faces))
    methods = group_by_method(videos)
    for method, subset in {"all": videos, **(methods if len(methods) > 1 else {})}.items():
        metrics = measure_videos(subset).video
        low, high = metrics.intervals.get("auc", (np.nan, np.nan))
        flagged = (
            np.mean([video.score >= run.threshold for video in subset if video.label == label])
            for label in (REAL, FAKE)
        )
        yield (
            *(name, method, len(subset), f"{100 * metrics.auc:.1f} ({100 * low:.1f}-{100 * high:.1f})"),
            *(f"{share:.0%}" for share in flagged),
            f"{correlate_with_sharpness(faces, videos):+.2f}" if method == "all" else "",
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="the directory with the samples")
    parser.add_argument(
        "--generated", type=Path, default=SHARED_ROOT / "data/generated", help="stills in real/ and fake/"
    )
    parser.add_argument("--work", type=Path, default=WORK_ROOT / "detection", help="for stores and runs")
    parser.add_argument("--train-on", choices=FACE_COUNTS, action="append", help="by default, all samples")
    parser.add_argument("--faces", type=int, help="the number of faces that training sees")
    parser.add_argument("--leave-out", metavar="METHOD", help="train without this method's fakes")
    parser.add_argument("--model", default="auto")
    parser.add_argument("--recipe", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    log_to_stderr()
    roots = {
        name: root
        for name in options.train_on or FACE_COUNTS
        if (root := genuine_samples.find_sample_root(options.root, MARKERS[name]))
    }
    if not roots:
        raise SystemExit(f"--root {options.root} contains none of the samples.")
    print(describe_hardware())
    for name, root in roots.items():
        store, tests = prepare_stores(name, root, options)
        methods = {video.method for video in Store(store).videos if video.label == FAKE}
        if options.leave_out and options.leave_out not in methods:
            raise SystemExit(f"--leave-out {options.leave_out} is none of: {', '.join(sorted(methods))}.")
        face_count = options.faces or FACE_COUNTS[name]
        settings = TrainSettings(
            model=ModelSpec(name=options.model),
            recipe=options.recipe,
            batch_size=BATCH_SIZE,
            steps=face_count // BATCH_SIZE,
            methods=tuple(methods - {options.leave_out}) if options.leave_out else (),
            seed=options.seed,
        )
        details = (
            name,
            options.model,
            Path(options.recipe).name,
            face_count,
            options.leave_out,
            options.seed,
        )
        start_seconds = time.process_time()
        trained = train(store, options.work / "runs" / "-".join(map(str, details)), settings)
        print(
            f"\n{trained.settings.model} with the {trained.settings.recipe} recipe, on {face_count:,} faces of "
            f"{name}: {(time.process_time() - start_seconds) / 60:.1f} CPU minutes in this call."
        )
        run = load_run(trained.path)
        print_table(HEADER, [row for test in tests.items() for row in measure_store(run, *test)])


if __name__ == "__main__":
    main()
