import av
import numpy as np
import pytest
from av.stream import Disposition

from ffkit.video import sample_frames
from tests.videos import create_moving_pattern, decode_sequentially, write_video


def merge_streams(sources, target, *, default=None, tags=()):
    """Write one video stream per source. `tags` are set on the file and on each stream."""
    with av.open(str(target), "w") as output:
        output.metadata.update(tags)
        inputs = [av.open(str(source)) for source in sources]
        streams = [output.add_stream_from_template(source.streams.video[0]) for source in inputs]
        for index, stream in enumerate(streams):
            stream.disposition = Disposition.default.value if index == default else 0
            stream.metadata.update(tags)
        for source, stream in zip(inputs, streams, strict=True):
            with source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.stream = stream
                    output.mux(packet)
    return target


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(("default", "expected_index"), [(0, 0), (1, 1), (None, 0)])
def test_default_stream_is_decoded(tmp_path, suffix, default, expected_index):
    sources = [write_video(tmp_path / f"{width}.mp4", create_moving_pattern(5, width)) for width in (48, 96)]
    path = merge_streams(sources, tmp_path / f"two.{suffix}", default=default)
    assert np.array_equal(sample_frames(path).frames, decode_sequentially(sources[expected_index]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_non_utf8_tags_are_accepted(tmp_path, suffix):
    source = write_video(tmp_path / f"plain.{suffix}", create_moving_pattern(5), codec="mpeg4")
    tags = dict.fromkeys(("title", "handler_name"), "Andr? M?ller")
    path = merge_streams([source], tmp_path / f"latin.{suffix}", tags=tags)
    assert path.read_bytes().count(b"Andr? M?ller") >= 2
    path.write_bytes(path.read_bytes().replace(b"Andr? M?ller", "André Müller".encode("latin-1")))
    assert np.array_equal(sample_frames(path).frames, decode_sequentially(source))
