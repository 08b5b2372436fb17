"""Single-threaded baselines: common extraction scripts, and the floor, which is the minimum decoding cost.

python -m benchmarks.scripts NAME OUT     reads video paths from stdin, and prints the CPU seconds for each
"""

import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import av
import cv2
import numpy as np

from benchmarks.clips import SHARED_ROOT

DLIB_MODEL = os.environ.get("DLIB_MODEL", "/usr/share/dlib/shape_predictor_68_face_landmarks.dat")
YUNET = SHARED_ROOT / "models/face_detection_yunet_2023mar.onnx"
SCRFD = SHARED_ROOT / "models/scrfd_2.5g.onnx"
ARCFACE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
TEMPLATE = (ARCFACE / 112 + 0.15) / 1.3 * 256


def read_sampled_frames(path, *, read_all=False):
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    sampled = set(np.linspace(0, count - 1, 32, dtype=int).tolist())
    for index in range(count):
        if not capture.grab():
            break
        if read_all or index in sampled:
            frame = capture.retrieve()[1]
            if index in sampled:
                yield index, frame


def align_face(frame, landmarks):
    affine, _ = cv2.estimateAffinePartial2D(landmarks, TEMPLATE, method=cv2.LMEDS)
    return cv2.warpAffine(frame, affine, (256, 256))


def create_opencv_script():
    detector = cv2.FaceDetectorYN.create(str(YUNET), "", (320, 320), 0.6)

    def process_video(path, out):
        for index, frame in read_sampled_frames(path):
            detector.setInputSize(frame.shape[1::-1])
            if (faces := detector.detect(frame)[1]) is not None:
                largest = max(faces, key=lambda face: face[2] * face[3])
                cv2.imwrite(f"{out}/{index}.png", align_face(frame, largest[4:14].reshape(5, 2)))

    return process_video


def create_insightface_script():
    import onnxruntime
    from insightface.model_zoo.scrfd import SCRFD as Detector

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    detector = Detector(str(SCRFD), onnxruntime.InferenceSession(SCRFD, options))

    def process_video(path, out):
        for index, frame in read_sampled_frames(path):
            for landmarks in detector.detect(frame, input_size=(640, 640), max_num=1)[1]:
                cv2.imwrite(f"{out}/{index}.png", align_face(frame, landmarks))

    return process_video


def create_dlib_script():
    """DeepfakeBench's recipe: it detects the face again in the crop, to save the crop's landmarks."""
    import dlib

    detector, predictor = dlib.get_frontal_face_detector(), dlib.shape_predictor(DLIB_MODEL)

    def detect_landmarks(bgr):
        rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
        if boxes := detector(rgb, 1):
            return np.array([(p.x, p.y) for p in predictor(rgb, max(boxes, key=lambda b: b.area())).parts()])
        return None

    def process_video(path, out):
        for index, frame in read_sampled_frames(path, read_all=True):
            if (points := detect_landmarks(frame)) is not None:
                crop = align_face(frame, points[[37, 44, 30, 49, 55]].astype(np.float32))
                if (points := detect_landmarks(crop)) is not None:
                    cv2.imwrite(f"{out}/{index}.png", crop)
                    np.save(f"{out}/{index}.npy", points)

    return process_video


def create_floor_script():
    """Decode only the 32 sampled frames and their references, with no conversion, detection or output."""

    def process_video(path, out):
        with av.open(path) as container:
            decoder = container.streams.video[0].codec_context
            decoder.thread_count = 1
            gops = []
            for packet in filter(lambda packet: packet.size, container.demux(video=0)):
                if packet.is_keyframe:
                    gops.append([])
                gops[-1].append(packet)
            timestamps = sorted(packet.pts for gop in gops for packet in gop)
            sampled = {timestamps[index] for index in np.linspace(0, len(timestamps) - 1, 32, dtype=int)}
            for gop in gops:
                last = max((n for n, packet in enumerate(gop) if packet.pts in sampled), default=-1)
                for packet in gop[: last + 1]:
                    decoder.skip_frame = "DEFAULT" if packet.pts in sampled else "NONREF"
                    decoder.decode(packet)
            decoder.decode(None)

    return process_video


if __name__ == "__main__":
    name, directory = sys.argv[1:]
    cv2.setNumThreads(1)
    script = globals()[f"create_{name}_script"]()
    Path(directory).mkdir(exist_ok=True)
    for line in sys.stdin:
        start, count = time.process_time(), 0
        while (seconds := time.process_time() - start) < 0.1:
            script(line.rstrip("\n"), tempfile.mkdtemp(dir=directory))  # overwriting files would be slower
            count += 1
        print(seconds / count, flush=True)
