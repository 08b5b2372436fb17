import itertools
import random
import subprocess
import sys
from collections import Counter

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffkit.core.errors import UnreadableVideoError
from ffkit.media import Video, get_equispaced_indices, retry_on_reread, timeline
from ffkit.media.frame import Display, create_frame
from ffkit.video import sample_frames
from tests.media.support import ENCODINGS, needs_ffmpeg, remux, remux_rotated
from tests.support import SHARED, needs_shared
from tests.videos import create_moving_pattern, decode_sequentially, write_video


def read_with_threads(path, indices):
    with Video(path, threads=3) as video:
        return retry_on_reread(lambda: [frame.get_rgb() for frame in video.get_frames_at(indices)])()


def assert_equals_sequential_decode(path, count):
    expected, clip = decode_sequentially(path), sample_frames(path, count)
    assert clip.indices == np.unique(np.linspace(0, len(expected) - 1, count, dtype=int)).tolist()
    assert all(np.array_equal(frame, expected[n]) for n, frame in zip(clip.indices, clip.frames, strict=True))
    assert all(map(np.array_equal, read_with_threads(path, clip.indices), clip.frames))
    return clip


@pytest.mark.parametrize("name", ENCODINGS)
def test_frames_equal_a_sequential_decode(tmp_path, name, monkeypatch):
    path = write_video(tmp_path / name, create_moving_pattern(130), **ENCODINGS[name])
    for count in (1, 3, 7, 32, 200):
        assert not assert_equals_sequential_decode(path, count).damage
    monkeypatch.setattr("ffkit.media.video._MAX_CACHED_FILE_BYTES", 0)
    assert_equals_sequential_decode(path, 5)


@pytest.mark.parametrize("name", ["ffpp.mp4", "h264.mkv", "h264.ts", "open-gop-hevc.mp4", "mpeg4.mp4"])
def test_common_encodings_use_a_decode_plan(tmp_path, name, monkeypatch):
    monkeypatch.delattr(Video, "_decode_sequentially")
    assert_equals_sequential_decode(
        write_video(tmp_path / name, create_moving_pattern(130), **ENCODINGS[name]), 9
    )


@pytest.mark.parametrize(
    "retime",
    [
        pytest.param(lambda pts, dts: (pts - 5000, dts - 5000), id="edit list"),
        pytest.param(
            lambda pts, dts: ((pts + 2048) ** 2 // 999, (dts + 2048) ** 2 // 999), id="variable rate"
        ),
        pytest.param(lambda pts, dts: (dts + 2048, dts + 2048), id="decoding times only"),
    ],
)
def test_irregular_timestamps_give_sequential_frames(tmp_path, retime):
    source = write_video(tmp_path / "source.mp4", create_moving_pattern(90), g="30")
    assert not assert_equals_sequential_decode(remux(source, tmp_path / "odd.mp4", retime), 8).damage


def test_size_change_and_mid_stream_start_give_sequential_frames(tmp_path):
    first = write_video(tmp_path / "a.ts", create_moving_pattern(40), g="10").read_bytes()
    second = write_video(tmp_path / "b.ts", create_moving_pattern(20, 64, 96)).read_bytes()
    (tmp_path / "joined.ts").write_bytes(first + second)
    clip = assert_equals_sequential_decode(tmp_path / "joined.ts", 6)
    assert {frame.shape for frame in clip.frames} == {(64, 96, 3), (96, 64, 3)}
    (tmp_path / "late.ts").write_bytes(first[188 * 30 :])
    assert assert_equals_sequential_decode(tmp_path / "late.ts", 6).frame_count < 40


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("data/odd/*")), ids=lambda path: path.name)
def test_unusual_files_decode_upright(path):
    clip = sample_frames(path, 5)
    assert not clip.damage
    count = 0
    with av.open(path) as container:
        stretch = container.streams.video[0].sample_aspect_ratio or 1
        for count, frame in enumerate(container.decode(video=0), 1):
            if count - 1 in clip.indices:
                expected = frame.to_ndarray(format="rgb24", width=round(frame.width * stretch))
                if frame.color_trc in (16, 18):  # HDR colours are tested separately
                    expected = create_frame(0, frame, Display(), 0).get_rgb()
                expected = np.rot90(
                    expected[:, ::-1] if "reflect" in path.name else expected, frame.rotation // 90
                )
                actual = clip.frames[clip.indices.index(count - 1)]
                assert np.array_equal(actual, expected[::-1, ::-1] if "reflect" in path.name else expected)
    assert clip.indices == np.linspace(0, count - 1, 5, dtype=int).tolist()


@needs_ffmpeg
@pytest.mark.parametrize(("degrees", "mirror"), list(itertools.product((0, 90, 180, 270), (False, True))))
def test_rotation_and_mirror_match_ffmpeg(tmp_path, degrees, mirror):
    remux_rotated(write_video(tmp_path / "a.mp4", create_moving_pattern(2)), "b.mp4", degrees, mirror)
    subprocess.run(["ffmpeg", "-v", "error", "-i", "b.mp4", "-frames:v", "1", "shown.png"], check=True)
    assert (
        np.abs(sample_frames("b.mp4", 1).frames[0].astype(int) - cv2.imread("shown.png")[..., ::-1]).mean()
        < 3
    )


@pytest.mark.parametrize("name", ["h264.mkv", "h264.avi", "mpeg4-b.avi", "fragmented.mp4", "faststart.mp4"])
def test_truncated_file_is_reported_and_not_padded(tmp_path, name):
    path = write_video(
        tmp_path / name,
        create_moving_pattern(100),
        **ENCODINGS.get(name, {"muxer": {"movflags": "faststart"}}),
    )
    intact_frames = decode_sequentially(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    clip = sample_frames(path, 200)
    assert clip.damage
    assert 5 < len(clip.indices) == clip.frame_count < 100
    assert np.array_equal(clip.frames[:-5], intact_frames[: len(clip.frames) - 5])


@pytest.mark.parametrize("name", ["ffpp.mp4", "h264.mkv", "h264.ts", "mpeg4-b.avi", "open-gop-hevc.mp4"])
def test_mutated_files_decode_or_raise_with_a_reason(tmp_path, name):
    original = write_video(tmp_path / name, create_moving_pattern(30), **ENCODINGS[name]).read_bytes()
    outcomes = Counter()
    for seed in range(100):
        rng, content = random.Random(seed), bytearray(original)
        for _ in range(rng.choice((1, 4, 40))):
            content[rng.randrange(len(content))] = rng.randrange(256)
        (tmp_path / name).write_bytes(content[: rng.choice((None, None, rng.randrange(len(content))))])
        try:
            clip = sample_frames(tmp_path / name, 4)
        except UnreadableVideoError as error:
            assert error.reason
            outcomes["rejected"] += 1
        else:
            outcomes["damaged" if clip.damage else "clean"] += 1
            assert clip.indices == get_equispaced_indices(clip.frame_count, 4)
            if not clip.damage:
                assert all(map(np.array_equal, read_with_threads(tmp_path / name, clip.indices), clip.frames))
    assert outcomes["clean"] >= 5 and outcomes["clean"] + outcomes["damaged"] >= 30, outcomes
    assert outcomes["damaged"] + outcomes["rejected"] >= 10, outcomes


@given(st.integers(1, 500), st.integers(1, 64), st.integers(1, 9))
def test_indices_are_distinct_and_in_range(frame_count, count, run_length):
    indices = get_equispaced_indices(frame_count, count, run_length)
    assert indices == sorted(set(indices))
    assert indices[0] == 0
    assert indices[-1] < frame_count
    assert len(indices) >= min(count, frame_count)


def test_frame_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_FRAMES", 20)
    for name in ("a.mp4", "a.ts"):
        with pytest.raises(UnreadableVideoError, match="limit of 20 frames"):
            sample_frames(write_video(tmp_path / name, create_moving_pattern(21)))


def test_pixel_limit_is_enforced_within_resource_limits(tmp_path):
    png = cv2.imencode(".png", np.zeros((8400, 8400), np.uint8))[1].tobytes()
    with av.open("bomb.mov", "w") as container:  # the header declares 64x64, unlike the frame
        stream = container.add_stream("png", rate=25)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 64, 64, "gray"
        packet = av.Packet(png)
        packet.stream, packet.pts, packet.dts = stream, 0, 0
        container.mux(packet)
    (tmp_path / "huge.mp4").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(999))
    for name in ("bomb.mov", "huge.mp4"):
        code = f"from ffkit.video import sample_frames; sample_frames({name!r})"
        limited_command = [
            "sh",
            "-c",
            'ulimit -d 300000 -t 10; OPENBLAS_NUM_THREADS=1 "$0" -c "$1"',
            sys.executable,
            code,
        ]
        assert f"Cannot read {name}" in subprocess.run(limited_command, capture_output=True, text=True).stderr
