"""Stores of the user's genuine samples, for `benchmarks.detection`. Each is extracted once."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import av

from ffkit.core.records import CLASS_NAMES, FAKE, REAL
from ffkit.datasets import scan_dataset
from ffkit.extract import extract, make_settings
from ffkit.system.cpu import count_usable_cores
from ffkit.system.files import write_csv

TEST_TARGETS = ("183", "253", "469", "481", "585", "599", "672", "720", "866", "878")
VAL_TARGETS = ("033", "044", "097", "210", "241", "945")
COMPRESSED_FRAME_COUNT = 200
CROPS_PER_VAL_CROP = 20


def find_sample_root(root: Path, marker: str) -> Path | None:
    """Return the directory below `root` that contains the relative path `marker`."""
    paths = (path for depth in range(5) for path in root.glob("*/" * depth + marker))
    return next((path.parents[marker.count("/")] for path in paths), None)


def write_split_lists(root: Path, directory: Path) -> Path:
    """Split FaceForensics++ by the fixed targets. A fake's target and source share a split."""
    splits: dict[str, list[tuple[str, ...]]] = {"train": [], "val": [], "test": []}
    fakes = root.glob("manipulated_sequences/*/c23/videos/*.mp4")
    for pair in sorted({tuple(sorted(path.stem.split("_"))) for path in fakes}):
        split = "test" if pair[0] in TEST_TARGETS else "val" if pair[0] in VAL_TARGETS else "train"
        splits[split].append(pair)
    directory.mkdir(parents=True, exist_ok=True)
    for split, pairs in splits.items():
        (directory / f"{split}.json").write_text(json.dumps(pairs))
    return directory


def extract_videos(root: Path, work: Path, *, reals_only: bool = False) -> Path:
    videos = scan_dataset("ffpp", root, splits_dir=write_split_lists(root, work / "splits")).videos
    if reals_only:
        videos = [video for video in videos if video.label == REAL and video.splits["official"] != "test"]
    return extract(videos, work / ("reals" if reals_only else "videos")).path


def extract_compressed_videos(root: Path, work: Path) -> Path:
    """Encode the start of each test video again at CRF 40, in FaceForensics++'s layout for c40."""
    splits_directory, copies = write_split_lists(root, work / "splits"), work / "c40-videos"
    videos = scan_dataset("ffpp", root, splits_dir=splits_directory).videos
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        for future in [
            pool.submit(encode_at_crf_40, video.path, copies / video.id.replace("/c23/", "/c40/"))
            for video in videos
            if video.splits["official"] == "test"
        ]:
            future.result()
    scan = scan_dataset("ffpp", copies, compression="c40", splits_dir=splits_directory)
    return extract(scan.videos, work / "c40", make_settings(frames=8)).path


def encode_at_crf_40(source_path: Path, path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(source_path) as source, av.open(partial := path.with_suffix(".part"), "w", "mp4") as output:
        video = source.streams.video[0]
        stream = output.add_stream("libx264", video.average_rate, {"crf": "40"})
        stream.width, stream.height, stream.pix_fmt = video.width, video.height, video.pix_fmt
        stream.thread_count = 1
        for frame in islice(source.decode(video), COMPRESSED_FRAME_COUNT):
            frame.pict_type = av.video.frame.PictureType.NONE  # let the encoder choose
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    partial.rename(path)


def extract_generated_faces(root: Path, work: Path) -> Path:
    """`root` has photos in real/ and generated faces in fake/."""
    labels = {CLASS_NAMES[label]: label for label in (REAL, FAKE)}
    rows = [(path, labels[path.parent.name], "test", "") for path in sorted(root.glob("*/*.jpg"))]
    return extract(_list_stills(root, rows, work / "generated-list"), work / "generated").path


def extract_crops(root: Path, work: Path) -> Path:
    rows = []
    for number, path in enumerate(sorted(root.glob("t*/*/*.jpg"))):
        split, method = path.parts[-3:-1]
        split = "val" if split == "train" and number % CROPS_PER_VAL_CROP == 0 else split
        rows.append((path, *((REAL, split, "") if method == "youtube" else (FAKE, split, method))))
    videos = _list_stills(root, rows, work / "crops-list")
    return extract(videos, work / "crops", make_settings(crop="none", size=256)).path


def _list_stills(root: Path, rows: list[tuple[Path, int, str, str]], directory: Path) -> list:
    """Scan stills, given with their label, split and method, as one group each."""
    if not directory.exists():
        directory.mkdir(parents=True)
        (directory / "files").symlink_to(root.resolve())
    write_csv(
        directory / "videos.csv",
        ["path", "label", "split", "method", "group"],
        (
            [f"files/{path.relative_to(root)}", CLASS_NAMES[label], split, method, f"still{number}"]
            for number, (path, label, split, method) in enumerate(rows)
        ),
    )
    return scan_dataset("folder", directory / "videos.csv").videos
