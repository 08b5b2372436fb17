"""A packet index, built without decoding: frame count, bit rate, entry points and frame dependencies."""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer

from ffkit.core.errors import UnreadableVideoError

MAX_FRAMES = 5_000_000

# Containers and codecs in which timestamps give the display order and each packet holds one frame.
_PLANNABLE_CONTAINERS = ("mov", "matroska", "mpegts")
_PLANNABLE_CODECS = ("h264", "hevc", "mpeg4", "vp9", "av1")
_MPEG4_PLACEHOLDER_BYTES = 20  # a packet of at most this size can be a placeholder with no frame
_ANNEX_B_IDR = re.compile(rb"\x00\x00\x01[\x25\x45\x65]")


@dataclass(frozen=True)
class DecodePlan:
    """The minimal set of packets that decodes the requested frames."""

    index_by_pts: dict[int, int]
    requested_packets: set[int]
    packet_ranges: list[range]
    """The packets to decode. Each range starts at an entry point."""


class Timeline:
    """The result of one pass over a video's packets. With `keep_packets`, they are cached in `packets`."""

    def __init__(self, path: Path, container: InputContainer, stream: av.VideoStream, keep_packets: bool):
        self.packets: list[av.Packet] = []
        self.damage, self._byte_count = "", 0
        codec, muxer = stream.codec_context.codec.canonical_name, container.format.name
        self._plannable = muxer.startswith(_PLANNABLE_CONTAINERS) and codec in _PLANNABLE_CODECS
        placeholder_bytes = _MPEG4_PLACEHOLDER_BYTES if codec == "mpeg4" else 0
        timestamps, is_visible, entries = array("q"), array("b"), array("q")
        for index, packet in enumerate(self._demux(container, stream)):
            if index >= MAX_FRAMES or (index == 0 and len(stream.index_entries) > MAX_FRAMES):
                raise UnreadableVideoError(path, f"it exceeds the limit of {MAX_FRAMES:,} frames")
            timestamps.append((packet.dts if packet.pts is None else packet.pts) or 0)
            self._byte_count += packet.size
            is_visible.append(not packet.is_discard)  # an edit list can discard reference frames
            if packet.is_keyframe and _is_entry_point(packet, stream):
                entries.append(index)
            if packet.pts is None or packet.size <= placeholder_bytes:
                self._plannable = False
            if packet.is_corrupt:
                self.damage = "the file is damaged or truncated"
            if keep_packets:
                self.packets.append(packet)
        self._timestamps, self._entries = np.array(timestamps, np.int64), np.array(entries, np.int64)
        visible = np.flatnonzero(is_visible)
        self._frame_packets = visible[np.argsort(self._timestamps[visible], kind="stable")]
        # If a stream has B-frames and monotonic timestamps, those are decoding timestamps.
        self._has_only_dts = muxer == "avi" or bool(
            stream.codec_context.has_b_frames and len(visible) > 2 and (np.diff(self._timestamps) > 0).all()
        )
        self._time_base = stream.time_base or Fraction(0)
        rate = stream.guessed_rate or Fraction(25)
        self.frame_rate = Fraction(rate.numerator, rate.denominator)
        self.frame_count = len(visible)
        """Derived from the packets. Only decoding confirms it."""

    def compute_bits_per_second(self) -> int:
        if not (count := len(self._timestamps)):
            return 0
        # If timestamps are missing or repeat, fall back to the frame rate.
        is_timed = count > 1 and self._time_base and len(np.unique(self._timestamps)) == count
        span = int(self._timestamps.max()) - int(self._timestamps.min())
        frame_seconds = span * self._time_base / (count - 1) if is_timed else 1 / self.frame_rate
        return round(8 * self._byte_count / (count * frame_seconds))

    def create_clock(self) -> "Clock":
        return Clock(float(self._time_base), float(1 / self.frame_rate), use_dts=self._has_only_dts)

    def can_plan(self) -> bool:
        if self.damage or not self._plannable or not self.frame_count or 0 not in self._entries[:1]:
            return False
        pts = self._timestamps[self._frame_packets]
        return bool(pts[0] >= self._timestamps[0] and (np.diff(pts) > 0).all() and not self._has_only_dts)

    def create_plan(self, indices: Sequence[int]) -> DecodePlan:
        packets = self._frame_packets[list(indices)]
        entries = np.searchsorted(self._entries, packets, side="right") - 1
        # In an open GOP, a frame displayed before its entry point also depends on the previous GOP.
        entries -= self._timestamps[packets] < self._timestamps[self._entries[entries]]
        packet_ranges: list[range] = []
        for start, last in sorted(zip(self._entries[entries].tolist(), packets.tolist(), strict=True)):
            if packet_ranges and start <= packet_ranges[-1].stop:
                packet_ranges[-1] = range(packet_ranges[-1].start, max(packet_ranges[-1].stop, last + 1))
            else:
                packet_ranges.append(range(start, last + 1))
        index_by_pts = dict(zip(self._timestamps[packets].tolist(), indices, strict=True))
        return DecodePlan(index_by_pts, set(packets.tolist()), packet_ranges)

    def _demux(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
        """Yield the stream's packets. Truncation raises no error, so compare the length with the header's."""
        count, last_packets = 0, {}
        try:
            for packet in container.demux():
                if packet.size:
                    last_packets[packet.stream_index] = packet
                    if packet.stream_index == stream.index:
                        count += 1
                        yield packet
        except (av.FFmpegError, OSError, IndexError) as error:
            self.damage = f"the file is damaged after {count} frames ({error})"
        if count and _is_truncated(stream, count, last_packets):
            self.damage = f"the file is damaged: it is truncated after {count} frames"


class Clock:
    """Assigns times to the frames of one decoding pass, starting at 0.

    A missing or decreasing timestamp, as in raw or concatenated streams, advances the time by one frame.
    """

    def __init__(self, time_base: float, frame_seconds: float, *, use_dts: bool):
        self._time_base, self._frame_seconds, self._by_decoding_time = time_base, frame_seconds, use_dts
        self._seconds = -frame_seconds
        self._origin: float | None = None

    def get_frame_seconds(self, frame: av.VideoFrame) -> float:
        """Must be called for every decoded frame, in order."""
        ticks = frame.dts if self._by_decoding_time else frame.pts
        if ticks is None:
            self._seconds += self._frame_seconds
        else:
            timestamp = ticks * self._time_base
            if self._origin is None or timestamp - self._origin <= self._seconds:
                self._origin = timestamp - (self._seconds + self._frame_seconds)
            self._seconds = timestamp - self._origin
        return self._seconds


def _is_truncated(stream: av.VideoStream, count: int, last_packets: dict[int, av.Packet]) -> bool:
    container = cast(InputContainer, stream.container)
    if container.format.name.startswith("mov"):
        return count < len(stream.index_entries)
    if container.format.name == "avi":
        return (last_packets[stream.index].dts or 0) + 2 < stream.frames
    if container.format.name.startswith(("matroska", "flv")) and container.duration:
        end = max(((p.pts or 0) + (p.duration or 0)) * p.time_base for p in last_packets.values())
        tolerance = 0.1 + 4 / (stream.average_rate or 1)  # the last packet need not be displayed last
        return end + tolerance < container.duration / av.time_base
    return False


def _is_entry_point(keyframe: av.Packet, stream: av.VideoStream) -> bool:
    """In H.264 only an IDR frame resets the references; later frames can refer past any other keyframe."""
    if stream.codec_context.codec.canonical_name != "h264":
        return True
    content, header = memoryview(keyframe), stream.codec_context.extradata or b""
    if len(header) < 5 or header[0] != 1:
        return bool(_ANNEX_B_IDR.search(content))
    offset, length_bytes = 0, (header[4] & 3) + 1
    while offset + length_bytes < len(content):
        if content[offset + length_bytes] & 0x1F == 5:
            return True
        offset += length_bytes + int.from_bytes(content[offset : offset + length_bytes])
    return False
