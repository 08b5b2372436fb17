"""Encoder settings and remuxing for the media tests."""

import os
import shutil

import av
import pytest

needs_ffmpeg = pytest.mark.skipif(
    not shutil.which("ffmpeg") and not os.environ.get("CI"), reason="requires the ffmpeg program"
)

X265 = {"codec": "libx265", "preset": "ultrafast"}
ENCODINGS = {
    "ffpp.mp4": {"pixels": "yuv444p", "preset": "medium", "g": "40"},
    "open-gop.mp4": {"x264-params": "open-gop=1:keyint=20:scenecut=0"},
    "intra-refresh.mp4": {"x264-params": "intra-refresh=1:keyint=15"},
    "interlaced.mp4": {"x264-params": "tff=1"},
    "fragmented.mp4": {"g": "25", "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "h264.mkv": {"g": "30"},
    "h264.ts": {"g": "30"},
    "h264.avi": {},
    "raw.h264": {},
    "open-gop-hevc.mp4": X265 | {"x265-params": "keyint=20:log-level=none"},
    "layered-hevc.mp4": X265 | {"x265-params": "temporal-layers=3:log-level=none"},
    "mpeg4.mp4": {"codec": "mpeg4"},
    "mpeg4-b.mp4": {"codec": "mpeg4", "bf": "2"},
    "mpeg4-b.avi": {"codec": "mpeg4", "bf": "2"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2"},
    "vp9.webm": {"codec": "libvpx-vp9", "g": "30", "cpu-used": "8"},
}


def remux(source, target, retime):
    with av.open(source) as before, av.open(target, "w") as after:
        stream = after.add_stream_from_template(before.streams.video[0])
        for packet in before.demux(video=0):
            if packet.size:
                packet.pts, packet.dts = retime(packet.pts, packet.dts)
                packet.stream = stream
                after.mux(packet)
    return target


def remux_rotated(source, target, degrees, mirror):
    with av.open(source) as before, av.open(target, "w") as after:
        stream = after.add_stream_from_template(before.streams.video[0])
        stream.set_display_rotation(degrees, hflip=mirror)
        for packet in filter(lambda packet: packet.size, before.demux(video=0)):
            packet.stream = stream
            after.mux(packet)
