"""Localisation, false alarms and speed of `predict`: `python -m benchmarks.prediction RUN FFPP_DIRECTORY`.

Splices and joins are made from decoded frames, so they add no second compression.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
from msgspec.structs import replace
from PIL import Image

from benchmarks.genuine_samples import TEST_TARGETS
from benchmarks.measuring import Cost, create_scratch_directory, describe_hardware
from ffkit.extract import load_face_detector
from ffkit.extract.video_faces import find_faces
from ffkit.faces.detection.devices import build_engine, load_graph
from ffkit.media import Media, Video
from ffkit.media.base import Metadata
from ffkit.store import StoredVideo
from sfdt_model import export_onnx, load_onnx, load_run, predict


class EditedVideo(Media):
    """The concatenation of (path, frame range) parts, at a constant frame rate."""

    def __init__(self, parts, frame_rate):
        self.parts, self.metadata = (
            parts,
            Metadata(sum(len(span) for _, span in parts), frame_rate=frame_rate),
        )

    def close(self):
        pass

    def get_frames_at(self, indices):
        indices, offset = set(indices), 0
        for path, span in self.parts:
            with Video(path) as video:
                shift = offset - span.start
                for frame in video.get_frames_at(index for index in span if index + shift in indices):
                    self.metadata.size = frame.width, frame.height
                    frame.index += shift
                    frame.seconds = float(frame.index / self.metadata.frame_rate)
                    yield frame
            offset += len(span)


class CachedDetector:
    """Scores each distinct crop once: a splice shares most of its frames with its original."""

    def __init__(self, run):
        self.run, self.profile, self.read_calibration, self.scores = (
            run,
            run.profile,
            run.read_calibration,
            {},
        )
        self.engine = build_engine(load_graph(load_face_detector(run.profile.extraction)))

    def score(self, crops):
        keys = [hash(crop.tobytes()) for crop in crops]
        new = {key: crop for key, crop in zip(keys, crops, strict=True) if key not in self.scores}
        self.scores.update(zip(new, self.run.score(list(new.values())), strict=True))
        return np.array([self.scores[key] for key in keys])

    def is_fake_by_mean(self, media, threshold):
        """The papers' rule: the highest person's mean over 32 frames."""
        settings = replace(self.profile.extraction, frames=32, face="people")
        faces = find_faces(StoredVideo(id="", root="", dataset=""), media, settings, self.engine)
        scores, tracks = self.score(faces.images), faces.rows["track"]
        return any(scores[tracks == track].mean() >= threshold for track in set(tracks))


def read_metadata(path):
    with Video(path) as video:
        return video.metadata


def read_first_frame(path):
    with Video(path) as video:
        (frame,) = video.get_frames_at([0])
    return frame


def time_prediction(*arguments):
    """Start the command from a small process, because a child inherits its parent's peak memory."""
    source = "import sys, benchmarks.measuring as m; print(*vars(m.time_ffkit(*sys.argv[1:])).values())"
    output = subprocess.check_output([sys.executable, "-c", source, "predict", *map(str, arguments)])
    return Cost(*map(float, output.split()))


def create_splice(real, fake, rng):
    """Return the original with 2 to 4 s of the fake, and that interval in seconds."""
    metadata = read_metadata(real)
    rate, frame_count = metadata.frame_rate, metadata.frame_count
    length = round(rng.uniform(2, 4) * rate)
    start = int(rng.integers(min(frame_count, read_metadata(fake).frame_count) - length))
    stop = start + length
    parts = [(real, range(start)), (fake, range(start, stop)), (real, range(stop, frame_count))]
    return EditedVideo(parts, rate), (float(start / rate), float(stop / rate))


def compute_iou(segments, start, end):
    overlap = sum(max(0, min(s.end, end) - max(s.start, start)) for s in segments)
    return overlap / (end - start + sum(s.end - s.start for s in segments) - overlap)


def measure_splices(detector, reals, root, dump):
    def classify(media, name, interval=None):
        result = predict(detector, media)
        if dump:
            people = [(person.seconds, person.frame_scores) for person in result.people]
            with dump.open("a") as file:
                print(json.dumps({"name": name, "interval": interval, "people": people}), file=file)
        return result, detector.is_fake_by_mean(media, result.threshold)

    rng, alarms, splices = np.random.default_rng(0), [], []
    for real in reals:
        with Video(real) as media:
            result, by_mean = classify(media, real.stem)
        alarms.append((result.verdict == "fake", by_mean))
        for fake in sorted(root.glob(f"manipulated_sequences/*/c23/videos/{real.stem}_*.mp4")):
            media, interval = create_splice(real, fake, rng)
            result, by_mean = classify(media, f"{fake.parents[2].name}/{fake.stem}", interval)
            splices.append((compute_iou(result.segments, *interval), by_mean))
    ious, by_mean = np.array(splices).T
    print(
        f"{len(ious)} splices: a segment overlaps {np.sum(ious > 0)}, with a mean IoU of {ious[ious > 0].mean():.2f}; "
        f"the 32-frame mean flags {by_mean.sum():.0f}"
    )
    print(
        "{} reals: segments flag {}, the 32-frame mean {}".format(len(reals), *np.sum(alarms, axis=0)),
        flush=True,
    )


def measure_joined_reals(detector, reals, minutes):
    """The reals repeat until the duration is reached."""
    parts, remaining = [], round(minutes * 60 * 30)
    remaining_paths = itertools.cycle(reals)
    while remaining > 0:
        path = next(remaining_paths)
        parts.append((path, range(min(remaining, read_metadata(path).frame_count))))
        remaining -= len(parts[-1][1])
    result = predict(detector, media := EditedVideo(parts, 30))
    print(
        f"{minutes:g} minutes of joined reals: {result.verdict}, {len(result.people)} people, {len(result.segments)} "
        f"segments of {sum(s.end - s.start for s in result.segments):.1f} s; "
        f"fake by the 32-frame mean: {detector.is_fake_by_mean(media, result.threshold)}"
    )


def write_loop(source, path, seconds):
    """Repeat the packets of `source`, without encoding."""
    with av.open(source) as container, av.open(path, "w") as output:
        stream = container.streams.video[0]
        copy = output.add_stream_from_template(stream)
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in container.demux(stream) if p.size]
        end = round(seconds / stream.time_base)
        for offset in range(0, end, stream.duration):
            for content, pts, dts, is_keyframe in packets:
                if dts + offset >= end:
                    break
                packet = av.Packet(content)
                packet.pts, packet.dts, packet.is_keyframe = pts + offset, dts + offset, is_keyframe
                packet.time_base, packet.stream = stream.time_base, copy
                output.mux(packet)
    return path


def measure_long_video(run, source, directory, minutes):
    video, crops = write_loop(source, directory / "long.mp4", 60 * minutes), []

    def keep_first_crops(window, _):
        crops[:] = crops or window.crops

    predict(run, write_loop(source, directory / "warm-up.mp4", 1))
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    face_count = predict(run, video, on_window=keep_first_crops).face_count
    total, wall = time.process_time() - cpu_start, time.perf_counter() - wall_start
    start = time.process_time()
    with av.open(video) as container:
        container.streams.video[0].codec_context.thread_count = 1
        sum(1 for _ in container.decode(video=0))
    decoding, start = time.process_time() - start, time.process_time()
    run.score(crops)
    forward = (time.process_time() - start) * face_count / len(crops)
    print(
        f"{minutes:g} minutes of 720p, {face_count} faces: {total:.1f} s of CPU on {total / wall:.2f} cores, "
        f"{total / (decoding + forward):.2f} times decoding ({decoding:.1f} s) and forward passes ({forward:.1f} s)",
        flush=True,
    )
    return video, crops


def measure_speed(run, reals, minutes, still_count, video_count):
    source = next(path for path in reals if read_first_frame(path).height == 720)
    with create_scratch_directory("prediction") as directory:
        video, crops = measure_long_video(run, source, directory, minutes)
        export_onnx(run, onnx_file := directory / "run.onnx")
        difference = np.abs(
            load_onnx(onnx_file).score(crops) - load_run(run.path, precision="fp32").score(crops)
        )
        print(f"ONNX against torch in fp32, on {len(crops)} faces: at most {difference.max():.1g}")
        for name in ("stills", "videos"):
            (directory / name).mkdir()
        Image.fromarray(read_first_frame(source).get_rgb()).save(still := directory / "still.jpg")
        short_video = write_loop(source, directory / "short.mp4", 3)
        for name, path, count in (("stills", still, still_count), ("videos", short_video, video_count)):
            for index in range(count):
                (directory / name / f"{index}{path.suffix}").symlink_to(path)
        for title, *arguments in (
            ("one still, ONNX", onnx_file, still),
            ("one still, run", run.path, still),
            (f"{still_count} stills", run.path, directory / "stills", "--images", "stills"),
            (f"{video_count} videos of 3 s", run.path, directory / "videos"),
            (f"{minutes:g} minutes", run.path, video),
        ):
            cost = time_prediction(*arguments)
            print(
                f"{title}: {cost.wall_seconds:.1f} s, {cost.cpu_seconds:.1f} s of CPU, {cost.peak_megabytes:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("root", type=Path, help="A FaceForensics++ directory with c23 videos.")
    parser.add_argument(
        "--parts", nargs="+", choices=(parts := ("splices", "joined", "speed")), default=parts
    )
    parser.add_argument("--targets", nargs="+", default=TEST_TARGETS, help="Reals that the run has not seen.")
    parser.add_argument("--joined-minutes", type=float, default=10)
    parser.add_argument("--long-minutes", type=float, default=60)
    parser.add_argument("--stills", type=int, default=1000)
    parser.add_argument("--videos", type=int, default=100)
    parser.add_argument("--dump", type=Path, help="Append the splices' scores as JSON lines.")
    options = parser.parse_args()
    print(describe_hardware())
    loaded_run = load_run(options.run)
    paths = [
        p for p in sorted(options.root.glob("original_sequences/*/c23/videos/*")) if p.stem in options.targets
    ]
    cached_detector = CachedDetector(loaded_run)
    if "splices" in options.parts:
        measure_splices(cached_detector, paths, options.root, options.dump)
    if "joined" in options.parts:
        measure_joined_reals(cached_detector, paths, options.joined_minutes)
    if "speed" in options.parts:
        measure_speed(loaded_run, paths, options.long_minutes, options.stills, options.videos)
