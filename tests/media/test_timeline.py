"""Frame times, bit rate and interlacing."""

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from ffkit.media import Video, retry_on_reread
from ffkit.perturb import DistortedMedia
from ffkit.perturb.variants import COMPRESSION
from ffkit.video import sample_frames
from tests.media.support import ENCODINGS, remux
from tests.videos import create_moving_pattern, write_video


@pytest.mark.parametrize("disposal", [1, 2])
def test_gif_frames_and_times_match_pillow(disposal):
    images = [create_moving_pattern(1)[0].copy() for _ in range(7)]
    for index, image in enumerate(images):  # small changes, so that later frames store only a sub-rectangle
        image[20:30, 10 * index : 10 * index + 10] = 255
    first, *rest = map(Image.fromarray, images)
    durations = [40, 200, 40, 70, 500, 40, 40]
    first.save("a.gif", save_all=True, append_images=rest, duration=durations, loop=0, disposal=disposal)
    with Image.open("a.gif") as gif:
        expected = np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(gif)])
    clip = sample_frames("a.gif", 4)
    assert (clip.indices, clip.frame_count, clip.damage) == ([0, 2, 4, 6], 7, "")
    assert np.array_equal(clip.frames, expected[::2])
    assert clip.seconds == pytest.approx([0, 0.24, 0.35, 0.89])


@pytest.mark.parametrize("name", ENCODINGS)
def test_metadata_has_times_bit_rate_and_interlacing(tmp_path, name):
    path = write_video(tmp_path / name, create_moving_pattern(50), **ENCODINGS[name])
    clip = sample_frames(path, 9)
    assert clip.seconds == pytest.approx(np.divide(clip.indices, 25))
    with av.open(path) as container:
        bits = 8 * sum(packet.size for packet in container.demux(video=0))
    with Video(path) as video:
        retry_on_reread(lambda: list(video.get_frames_at([0])))()
        assert video.metadata.bits_per_second == pytest.approx(bits / 2, rel=0.03)
        assert video.metadata.interlaced == (name == "interlaced.mp4")


def test_times_follow_a_variable_frame_rate(tmp_path):
    source = write_video(tmp_path / "source.mp4", create_moving_pattern(60), g="30")
    path = remux(source, tmp_path / "a.mp4", lambda *times: [(time + 2048) ** 2 // 999 for time in times])
    with av.open(path) as container:
        times = np.array([frame.time for frame in container.decode(video=0)])
    clip = sample_frames(path, 8)
    assert clip.seconds == pytest.approx(times[clip.indices] - times[0])
    for step in ((COMPRESSION, 1), ("blur", 1)):
        with DistortedMedia(Video(path), [step], "a") as distorted:
            assert [frame.seconds for frame in distorted.get_frames_at(clip.indices)] == clip.seconds


def test_time_is_monotonic_across_concatenated_streams(tmp_path):
    (tmp_path / "twice.ts").write_bytes(
        write_video(tmp_path / "a.ts", create_moving_pattern(20)).read_bytes() * 2
    )
    assert sample_frames("twice.ts", 40).seconds == pytest.approx(np.arange(40) / 25)
