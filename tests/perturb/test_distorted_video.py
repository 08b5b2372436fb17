"""DeeperForensics: each real gets the distortions that are listed for its fake."""

import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from ffkit import FaceDataset
from ffkit.media import Video
from ffkit.perturb import DistortedMedia
from tests.perturb.reference import compress_reference, compute_max_difference, perturb_reference, warp_frame
from tests.support import run_ffkit
from tests.videos import create_moving_pattern, decode_sequentially, write_face_video, write_video

SET = "end_to_end_mix_3_distortions"
STEPS = {"000": "GB:1 VC:1 CC:2", "001": "JPEG:1 CC:1 GB:2"}
REALS = "original_sequences/youtube/c23/videos"


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    dataset_directory = tmp_path_factory.mktemp("deeperforensics")
    lists = dataset_directory / "dfo/lists"
    for index, target in enumerate(STEPS):
        write_face_video(dataset_directory / f"ffpp/{REALS}/{target}.mp4", 7, start=index, pixels="yuv444p")
        write_face_video(
            dataset_directory / f"dfo/manipulated_videos/{SET}/{target}_M101.mp4", 4, start=9 + index
        )
    lines = [f"manipulated_videos/{SET}/{target}_M101.mp4 {steps}\n" for target, steps in STEPS.items()]
    meta = lists / f"manipulated_videos_distortions_meta/manipulated_videos_{SET}_meta.txt"
    meta.parent.mkdir(parents=True)
    meta.write_text("".join(lines))
    (lists / "splits").mkdir()
    for split, target in (("train", "000"), ("val", "002"), ("test", "001")):
        (lists / f"splits/{split}.txt").write_text(f"{target}_M101.mp4\n")
    dataset = ("--dataset", "deeperforensics", "--root", dataset_directory / "dfo", "--set", SET)
    run_ffkit(
        "extract", *dataset, "--frames", 3, "--size", 96, "--out", dataset_directory / "store", "--workers", 1
    )
    return dataset_directory


@pytest.fixture(scope="module")
def frames(dataset_directory):
    """The expected frames of each video. The compression step goes through a file."""
    frames = {
        f"manipulated_videos/{SET}/{p.name}": decode_sequentially(p)
        for p in dataset_directory.glob("dfo/*/*/*.mp4")
    }
    first, second = (
        decode_sequentially(dataset_directory / f"ffpp/{REALS}/{target}.mp4") for target in STEPS
    )
    blurred = [perturb_reference(frame, "blur", 1) for frame in first]
    encoded = compress_reference(blurred, 30, dataset_directory / "encoded.mp4")
    frames[f"{REALS}/000.mp4"] = [perturb_reference(frame, "contrast", 2) for frame in encoded]
    for step in (("pixel", 1), ("contrast", 1), ("blur", 2)):
        second = [perturb_reference(frame, *step) for frame in second]
    return frames | {f"{REALS}/001.mp4": second}


def compute_max_error(store, frames, transform=lambda frame: frame):
    faces = FaceDataset(store)
    assert len(faces) == 12
    return max(
        compute_max_difference(
            face["image"],
            warp_frame(transform(frames[face["video"]][face["frame"]]), face["affine"], faces.settings.size),
        )
        for face in faces
    )


def test_extraction_distorts_only_reals(dataset_directory, frames):
    assert compute_max_error(dataset_directory / "store", frames) <= 1


def test_recropping_repeats_the_distortions(dataset_directory, frames):
    run_ffkit(
        "extract", "--like", dataset_directory / "store", "--size", 64, "--out", "again", "--workers", 1
    )
    assert compute_max_error("again", frames) <= 1


def test_perturbation_follows_the_distortions(dataset_directory, frames):
    run_ffkit("perturb", dataset_directory / "store", "--kind", "pixel", "--out", "pixel", "--workers", 1)
    assert compute_max_error("pixel", frames, lambda frame: perturb_reference(frame, "pixel", 3)) <= 1


@pytest.mark.parametrize(
    "steps", [[("noise", 1), ("block", 1)], [("noise", 1), ("compression", 2), ("block", 1)]]
)
def test_frame_is_independent_of_other_requested_indices(steps):
    write_video(Path("a.mp4"), create_moving_pattern(9))
    with DistortedMedia(Video("a.mp4"), steps, "a.mp4") as video:
        all_frames, selected_frames = (
            {frame.index: frame.get_rgb() for frame in video.get_frames_at(indices)}
            for indices in (range(9), [2, 5])
        )
    assert (list(all_frames), list(selected_frames)) == (list(range(9)), [2, 5])
    assert np.array_equal(all_frames[5], selected_frames[5])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident memory from /proc")
def test_encoding_memory_is_independent_of_length():
    write_video(Path("long.mp4"), create_moving_pattern(1, 320, 240) * 500, preset="ultrafast")

    def get_resident_bytes(_):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    with DistortedMedia(Video("long.mp4"), [("compression", 5)], "long.mp4") as video:
        early, late = map(get_resident_bytes, video.get_frames_at([100, 499]))
    assert late - early < 15e6  # the intermediate frames would take 46 MB even as 4:2:0
