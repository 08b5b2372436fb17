"""Builders of dataset trees, and helpers to scan them. Files have one byte, because a scan decodes nothing."""

import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

from hypothesis import strategies as st

from ffkit.core.records import SPLITS, VideoRecord
from ffkit.datasets import scan_dataset
from tests.support import SHARED, run_ffkit

LISTS = SHARED / "data/lists"
METHODS = ("Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures")


def touch_files(root, names):
    paths = [root / name for name in names]
    for directory in {path.parent for path in paths}:
        directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        path.write_bytes(b"x")
    return root


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def generate_ffpp_paths(pairs, compression="c23", methods=METHODS):
    for pair in pairs:
        for target, source in (pair, pair[::-1]):
            yield f"original_sequences/youtube/{compression}/videos/{target}.mp4"
            for method in methods:
                yield f"manipulated_sequences/{method}/{compression}/videos/{target}_{source}.mp4"


def load_published_pairs():
    return {path.stem: json.loads(path.read_text()) for path in sorted((LISTS / "ffpp/splits").iterdir())}


def create_full_ffpp(root):
    pairs = [pair for split in load_published_pairs().values() for pair in split]
    shutil.copytree(LISTS / "ffpp/splits", root / "splits")
    return touch_files(root, generate_ffpp_paths(pairs, methods=(*METHODS, "FaceShifter")))


def create_full_celebdf(root):
    touch_files(root, (LISTS / "celebdf/all_videos.txt").read_text().split())
    shutil.copy(LISTS / "celebdf/List_of_testing_videos.txt", root)
    return root


def create_full_deeperforensics(root):
    shutil.copytree(LISTS / "deeperforensics/lists", root / "lists")
    names = (root / "lists/manipulated_videos_lists/manipulated_videos_list.txt").read_text().split()
    return touch_files(root, [*names, "source_videos/M004/light_down/angry/camera_front/M004_light_down.mp4"])


SMALL_PAIRS = {"train": [["000", "003"], ["001", "870"]], "val": [["004", "982"]], "test": [["002", "006"]]}
CELEB_NAMES = (
    *("Celeb-real/id0_0000.mp4", "Celeb-real/id1_0000.mp4", "YouTube-real/00007.mp4"),
    *("Celeb-synthesis/id0_id1_0000.mp4", "Celeb-synthesis/id1_id0_0000.mp4"),
)
CELEB_LIST = "1 Celeb-real/id0_0000.mp4\n0 Celeb-synthesis/id0_id1_0000.mp4\n"


def create_small_ffpp(root, compression="c23", lists=True):
    for split, pairs in SMALL_PAIRS.items():
        touch_files(root, generate_ffpp_paths(pairs, compression))
        if lists:
            write_text(root / f"splits/{split}.json", json.dumps(pairs))
    return root


def create_small_celebdf(root, names=CELEB_NAMES, test_list=CELEB_LIST):
    write_text(root / "List_of_testing_videos.txt", test_list)
    return touch_files(root, names)


def count_by_split(videos, scheme="official"):
    """Count the reals and fakes in each split."""
    actual = Counter((video.splits[scheme], video.label) for video in videos)
    return {split: (actual[split, 0], actual[split, 1]) for split, _ in actual}


def to_frame_paths(names):
    """Return DeepfakeBench's path of each video's first frame."""
    parts = (name.removesuffix(".mp4").rpartition("/") for name in names)
    return [f"{directory.removesuffix('/videos')}/frames/{name}/000.png" for directory, _, name in parts]


def create_deepfakebench_tree(directory, name):
    """Create one frame for each video in DeepfakeBench's published JSON file."""
    (directory / "dataset_json").mkdir()
    copy = shutil.copy(LISTS / f"deepfakebench/{name}.json", directory / "dataset_json")
    (labels,) = json.loads(Path(copy).read_text()).values()
    videos = (video for splits in labels.values() for split in splits.values() for video in split.values())
    directories = {frame.rpartition("/")[0] for video in videos for frame in video["frames"]}
    return touch_files(directory / "rgb", [f"{video}/007.png" for video in directories])


def create_celebdfpp(root):
    methods = ("FaceSwap/SimSwap", "FaceSwap/GHOST", "FaceReenact/LIA")
    fakes = [f"Celeb-synthesis/{method}/id{n}_id9_0000.mp4" for method in methods for n in range(4)]
    listed = f"1 Celeb-real/id0_0000.mp4\n0 {fakes[0]}\n0 {fakes[10]}"
    return create_small_celebdf(root, [*(f"Celeb-real/id{n}_0000.mp4" for n in range(4)), *fakes], listed)


FOOTAGE_NAMES = st.sampled_from("abcdef")


RECORD_ROWS = st.lists(
    st.tuples(st.sampled_from([0, 1]), FOOTAGE_NAMES, FOOTAGE_NAMES, st.sampled_from([*SPLITS, None]))
)


def create_records(rows):
    return [
        VideoRecord(
            id=f"{number}.mp4",
            root="/",
            dataset="d",
            label=label,
            target=target,
            source=source * label,
            splits={"official": split},
        )
        for number, (label, target, source, split) in enumerate(rows)
    ]


def scan_fields(root, dataset="celebdf"):
    return [(v.path.stem, v.label, v.target, v.source, v.splits) for v in scan_dataset(dataset, root).videos]


def get_scan_error(*options):
    return run_ffkit("scan", "--dataset", *options, status=2).stderr


def get_groups(scan):
    by_target = defaultdict(list)
    for video in scan.videos:
        by_target[video.target].append(video)
    for videos in by_target.values():
        assert len({(video.splits["official"], video.splits["grouped"]) for video in videos}) == 1
    return sorted(sorted(video.id for video in videos) for videos in by_target.values())
