import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ffkit import FaceDataset
from ffkit.jobs import Execution
from ffkit.perturb import PAPER_KINDS, PerturbFaces, perturb_store, stream_perturbed, variants_of
from ffkit.store import Perturbation, Store
from tests.perturb.checks import read_contents, read_images, take_snapshot
from tests.perturb.reference import (
    DETERMINISTIC,
    compress_reference,
    compute_max_difference,
    perturb_reference,
    warp_frame,
)
from tests.stores import make_synthetic_video, write_store
from tests.support import run_ffkit
from tests.videos import decode_sequentially


@pytest.fixture(scope="module")
def protocol(extracted, tmp_path_factory):
    """The stores of `--kind all`, by kind and level."""
    out = tmp_path_factory.mktemp("protocol")
    result = run_ffkit(
        "perturb", extracted / "shards/folder", "--kind", "all", "--out", out, "--workers", 2, "--json"
    )
    return {
        (perturbed["kind"], perturbed["level"]): perturbed["store"]
        for perturbed in json.loads(result.stdout)["stores"]
    }


def test_default_options_change_only_images_and_rerun_changes_nothing(store_copy):
    before = take_snapshot(store_copy)
    assert "shards/folder-blur-3 holds 6 faces of 3 videos" in run_ffkit("perturb", "--kind", "blur").stdout
    perturbed = Store("shards/folder-blur-3")
    assert perturbed.settings.perturbation == Perturbation(
        kind="blur", level=3, on="frame", seed=0, parent="folder"
    )
    assert [video.status for video in perturbed.videos] == ["ok", "ok", "no_face"]
    for clean, blurred in zip(FaceDataset(store_copy), FaceDataset(perturbed.path), strict=True):
        assert [name for name in clean if not np.array_equal(clean[name], blurred[name])] == ["image"]
    assert take_snapshot(store_copy) == before
    run_ffkit("verify", perturbed.path)

    finished = take_snapshot("shards")
    run_ffkit("perturb", "--kind", "blur")
    assert take_snapshot("shards") == finished


def test_kind_all_is_paper_protocol(protocol):
    assert list(protocol) == [(kind, level) for kind in PAPER_KINDS for level in range(1, 6)]
    assert variants_of("all", 2) == [(kind, 2) for kind in PAPER_KINDS]
    assert variants_of(["all", "blur", "block"])[24:] == [("pixel", 5), ("block", 3)]


def test_faces_equal_crops_of_fully_perturbed_frames(extracted, protocol):
    videos = {
        name: decode_sequentially(extracted / "videos" / name) for name in ("real/a.mp4", "fake/edge.mp4")
    }
    for kind, level in variants_of(DETERMINISTIC, "all"):
        for face in FaceDataset(protocol[kind, level]):
            frame = perturb_reference(videos[face["video"]][face["frame"]], kind, level)
            assert compute_max_difference(face["image"], warp_frame(frame, face["affine"], 96)) <= 1, (
                kind,
                level,
            )


def test_pixels_are_independent_of_workers_and_other_variants(extracted, protocol):
    run_ffkit(
        "perturb",
        extracted / "shards/folder",
        "--kind",
        "noise",
        "--level",
        2,
        "--out",
        "alone",
        "--workers",
        1,
    )
    assert read_contents("alone") == read_contents(protocol["noise", 2])


@pytest.mark.parametrize("held_bytes", [1 << 30, 0])
def test_stream_equals_stored_pixels(extracted, protocol, monkeypatch, held_bytes):
    monkeypatch.setattr("ffkit.perturb.crop_buffers.MAX_IN_MEMORY_BYTES", held_bytes)
    faces = FaceDataset(extracted / "shards/folder")
    streamed = list(stream_perturbed(faces, variants_of("all")))
    for variant, store in protocol.items():
        assert [video[variant].video for video in streamed] == faces.videos
        assert np.array_equal(
            [image for video in streamed for image in video[variant].images[:]], read_images(store)
        )


def test_many_large_variants_use_bounded_memory(monkeypatch):
    monkeypatch.setattr("ffkit.perturb.crop_buffers.MAX_IN_MEMORY_BYTES", 1 << 20)
    faces = FaceDataset(write_store(Path("clean"), [make_synthetic_video("a", faces=40, size=128)]))
    tracemalloc.start()
    (video,) = stream_perturbed(faces, variants_of(DETERMINISTIC, "all"), on="crop")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(variant.images) for variant in video.values()] == [40] * 20
    assert peak < 3 * 40 * 128 * 128 * 3


def test_compression_equals_encoding_entire_video(extracted):
    faces = FaceDataset(extracted / "shards/folder")
    at_edge, centred, _ = stream_perturbed(faces, [("compression", 1), ("compression", 5)])
    frames = decode_sequentially(extracted / "videos/real/a.mp4")
    for level, crf in ((1, 30), (5, 40)):
        recompressed = compress_reference(frames, crf, Path("again.mp4"))
        perturbed = centred["compression", level]
        expected = [warp_frame(recompressed[row["frame"]], row["affine"], 96) for row in perturbed.rows]
        assert compute_max_difference(perturbed.images, expected) <= 1
    # Odd sides, which 4:2:0 cannot hold, do not shift the face.
    light, heavy = (
        np.abs(perturbed.images - faces.read_images(range(3)).astype(int)).mean()
        for perturbed in at_edge.values()
    )
    assert 0 < light < heavy < 12


def test_on_crop_needs_no_videos_and_keeps_masks():
    videos = [
        make_synthetic_video("a", label=1, masks=True),
        make_synthetic_video("b"),
        make_synthetic_video("c", faces=0),
    ]
    source = write_store(Path("clean"), videos)
    run_ffkit(
        "perturb",
        source,
        "--kind",
        "noise,block",
        "--on",
        "crop",
        "--seed",
        7,
        "--codec",
        "compact",
        "--workers",
        1,
    )
    for kind in ("noise", "block"):
        stored = FaceDataset(f"clean-{kind}-3-crop", masks=True)
        assert (stored.settings.perturbation.on, stored.settings.codec, len(stored.videos)) == (
            "crop",
            "compact",
            3,
        )
        transformed = FaceDataset(source, masks=True, transform=PerturbFaces(kind, seed=7))
        np.testing.assert_equal(list(stored), list(transformed))


def test_parts_together_store_selected_split():
    source = write_store(
        Path("clean"), [make_synthetic_video(f"{n}", split=("test", "train")[n > 3]) for n in range(6)]
    )
    for part in ((1, 2), (2, 2)):
        execution = Execution(workers=1, part=part)
        (perturbed,) = perturb_store(
            source, [("pixel", 1)], on="crop", split="test", execution=execution
        ).values()
    assert ([video.id for video in perturbed.videos], perturbed.pending) == (["0", "1", "2", "3"], [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "saturation, contrast, noise, blur, pixel, block, jpeg, compression"),
        (("--kind", "fog"), "saturation, contrast, noise, blur, pixel, block, jpeg, compression, all"),
        (("--kind", "blur", "--level", "6"), "1, 2, 3, 4, 5"),
        (("--kind", "blur", "--split", "dev"), "train, val, test"),
        (("--kind", "blur", "--codec", "png"), "raw, compact"),
        (("--kind", "blur", "--root", "nowhere"), "not a directory"),
        (("--kind", "compression", "--on", "crop"), "--on frame"),
    ],
)
def test_invalid_options_list_valid_values(options, message):
    source = write_store(Path("shards/clean"), [make_synthetic_video("a")])
    assert message in run_ffkit("perturb", *options, status=2).stderr
    assert list(Path("shards").iterdir()) == [source]


def test_perturbed_store_cannot_be_perturbed(protocol):
    assert (
        "perturbed already" in run_ffkit("perturb", protocol["blur", 1], "--kind", "noise", status=2).stderr
    )
