"""Re-encode a video in constant memory, by passing packets directly from an encoder to a decoder."""

import itertools
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from operator import attrgetter

import av
import cv2
from av.video.reformatter import VideoReformatter

from ffkit.media import Frame
from ffkit.media.frame import DecodedFrame, Display

from .patch import Size

CRF_BY_LEVEL = {1: 30, 2: 32, 3: 35, 4: 38, 5: 40}


def recompress_frames(frames: Iterator[Frame], level: int, frame_rate: Fraction) -> Iterator[Frame]:
    """Encode all frames of a video with libx264, and yield them decoded."""
    pending: deque[tuple[int, float]] = deque()  # the codec delays frames, but preserves their order

    def enqueue_frame(frame: Frame) -> Frame:
        pending.append((frame.index, frame.seconds))
        return frame

    for size, segment in itertools.groupby(map(enqueue_frame, frames), attrgetter("width", "height")):
        decoder = av.CodecContext.create("h264", "r")
        decoder.thread_count = 1
        for packet in itertools.chain(_encode_frames(segment, size, CRF_BY_LEVEL[level], frame_rate), [None]):
            for decoded in decoder.decode(packet):
                index, seconds = pending.popleft()
                frame: Frame = DecodedFrame(index, decoded, Display(), seconds)
                is_padded = (frame.width, frame.height) != size
                yield Frame(index, frame.get_region((0, 0, *size)), seconds) if is_padded else frame


def _encode_frames(
    frames: Iterator[Frame], size: Size, crf: int, frame_rate: Fraction
) -> Iterator[av.Packet]:
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height = (length + length % 2 for length in size)  # 4:2:0 requires even sides
    encoder.pix_fmt, encoder.framerate, encoder.time_base = "yuv420p", frame_rate, 1 / frame_rate
    # The output depends on the thread count, and with AVX-512 it varies between runs.
    encoder.thread_count = 1
    encoder.options = {"crf": str(crf), "x264-params": "cpu-independent=1"}
    reformatter = VideoReformatter()
    for frame in frames:
        rgb = cv2.copyMakeBorder(
            frame.get_rgb(), 0, frame.height % 2, 0, frame.width % 2, cv2.BORDER_REPLICATE
        )
        yuv = reformatter.reformat(av.VideoFrame.from_ndarray(rgb, "rgb24"), format="yuv420p", threads=1)
        yuv.pts = frame.index
        yield from encoder.encode(yuv)
    yield from encoder.encode()
