import json

import cv2
import numpy as np
import pytest

from ffkit.extract import extract_video, make_settings
from ffkit.faces.detection.models import YUNET_FILE
from ffkit.video import sample_frames
from tests.support import CLIPS, SHARED, needs_shared

pytestmark = needs_shared


def test_recall_and_landmarks_match_opencv_yunet():
    reference = cv2.FaceDetectorYN.create(str(SHARED / "models" / YUNET_FILE), "", (320, 320), 0.6)
    errors = []
    for path in sorted(set(CLIPS.iterdir()) - {CLIPS / "facenet_video.mp4"}):
        clip, actual = sample_frames(path), extract_video(path, make_settings(face="track")).rows
        expected = {}
        for index, frame in zip(clip.indices, clip.frames, strict=True):
            reference.setInputSize(frame.shape[1::-1])
            if (faces := reference.detect(np.ascontiguousarray(frame[..., ::-1]))[1]) is not None:
                expected[index] = faces[faces[:, -1].argmax(), 4:14].reshape(5, 2)
        assert len(actual) >= len(expected), path.name
        for row in actual[np.isin(actual["frame"], list(expected))]:
            points = expected[row["frame"]]
            distance = np.linalg.norm(row["frame_landmarks"] - points, axis=1).mean()
            errors.append(distance / np.linalg.norm(points[0] - points[1]))
    print(f"median landmark distance: {np.median(errors):.1%} of the eye distance, over {len(errors)} faces")
    assert np.median(errors) < 0.05


@pytest.mark.parametrize("detector", ["yunet", "yunet-builtin", "scrfd_2.5g.onnx"])
def test_face_is_detected_and_shirt_print_is_not(detector):
    for name in ("intel_asl_again.mkv", "intel_asl_no.mkv"):
        boxes = extract_video(CLIPS / name, make_settings(detector=detector)).rows["box"]
        assert len(boxes) == 32
        assert boxes[:, 3].max() < 200  # the skull is on the chest, in the lower half of the frame
    assert (
        extract_video(CLIPS / "pyfeat_no_face.mp4", make_settings(detector=detector, frames=6)).video.status
        == "no_face"
    )


def test_one_person_is_tracked_through_crowd():
    boxes = extract_video(CLIPS / "facenet_video.mp4", make_settings(face="track")).rows["box"]
    assert len(boxes) == 32
    assert np.abs(np.diff(boxes, axis=0)).max() < np.median(boxes[:, 3] - boxes[:, 1]) / 2


def test_deepfakebench_crop_is_close_to_reference():
    probe_points = np.array([(64, 64), (192, 64), (64, 192), (192, 192)], np.float64)[None]
    distances = []
    for name, affines in json.loads((SHARED / "data/golden/deepfakebench_affines.json").read_text()).items():
        rows = extract_video(CLIPS / name, make_settings(crop="deepfakebench")).rows
        actual = dict(zip(rows["frame"].tolist(), rows["affine"], strict=True))
        for frame, expected in affines.items():
            in_frame = cv2.transform(probe_points, cv2.invertAffineTransform(np.array(expected)))
            distances.append(
                np.linalg.norm(cv2.transform(in_frame, actual[int(frame)]) - probe_points, axis=2).mean()
            )
    print(f"median distance: {np.median(distances):.1f} px, over {len(distances)} faces")
    assert np.median(distances) < 7
