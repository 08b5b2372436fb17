"""HDR video is tone-mapped to match its SDR source."""

import subprocess

import cv2
import numpy as np
import pytest

from ffkit.media import Video
from ffkit.video import sample_frames
from tests.media.support import needs_ffmpeg, remux_rotated
from tests.videos import load_portrait

pytestmark = needs_ffmpeg
PQ, HLG = "smpte2084", "arib-std-b67"
CHEEKS_AND_NOSE = np.s_[190:230, 150:250]


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *" ".join(arguments).split()], check=True)


def encode_hdr(rgb, curve, *, pixels="yuv420p10le", levels="tv", nits=203, zscale="", post_filter="null"):
    """Convert with zimg, with SDR white at `nits`."""
    cv2.imwrite("sdr.png", rgb[..., ::-1])
    run_ffmpeg(
        "-i sdr.png -vf format=gbrpf32le,setparams=color_primaries=bt709:color_trc=bt709:colorspace=gbr,"
        "zscale=t=linear,format=gbrpf32le,"
        f"zscale=p=bt2020:t={curve}:m=bt2020nc:r={levels}:npl={nits}{zscale},format={pixels},{post_filter}",
        f"-c:v libx264 -qp 0 -color_primaries bt2020 -color_trc {curve} -colorspace bt2020nc",
        f"-color_range {levels} hdr.mov",
    )
    return "hdr.mov"


@pytest.mark.parametrize(
    ("curve", "options"),
    [
        (PQ, {}),
        (PQ, {"pixels": "yuv444p10le", "levels": "pc"}),
        (HLG, {}),
        (HLG, {"zscale": ":agamma=0"}),  # the exact BT.2100 convention
        (HLG, {"pixels": "yuv422p10le"}),
        (HLG, {"pixels": "yuv420p"}),
    ],
)
def test_hdr_skin_colour_matches_sdr(curve, options):
    (decoded,) = sample_frames(encode_hdr(load_portrait(), curve, **options)).frames
    actual, original = (
        cv2.cvtColor(image[CHEEKS_AND_NOSE], cv2.COLOR_RGB2HSV).mean(axis=(0, 1))
        for image in (decoded, load_portrait())
    )
    assert actual[0] == pytest.approx(original[0], abs=2)
    assert actual[1:] == pytest.approx(original[1:], rel=0.1)
    assert np.abs(decoded.astype(int) - load_portrait()).mean() < 5


@pytest.mark.parametrize("curve", [PQ, HLG])
def test_highlights_are_compressed_and_not_clipped(curve):
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (16, 256, 3))
    (decoded,) = sample_frames(encode_hdr(ramp, curve, nits=1000)).frames.astype(int)
    assert np.ptp(decoded, axis=2).max() <= 1
    greys = decoded[8, :, 1]
    assert greys[0] == 0
    assert (np.diff(greys) >= 0).all()
    assert 230 < greys[132] < greys[160] < greys[255]  # from reference white to five times that


@pytest.mark.parametrize(("degrees", "mirror"), [(0, False), (90, False), (180, False), (270, True)])
def test_rotated_hdr_is_upright_in_regions_and_crops(degrees, mirror):
    source = encode_hdr(load_portrait()[:, 40:340], HLG)
    remux_rotated(source, "rotated.mov", degrees, mirror)
    expected = np.rot90(sample_frames(source).frames[0], degrees // 90)[:, :: -1 if mirror else 1]
    with Video("rotated.mov") as video:
        (frame,) = video.get_frames_at([0])
    for left, top, right, bottom in (
        (31, 7, 280, 299),
        (0, 0, 1, 1),
        (150, 150, 151, 154),
        (150, 150, 153, 151),
    ):
        assert np.array_equal(frame.get_region((left, top, right, bottom)), expected[top:bottom, left:right])
    affine = cv2.getRotationMatrix2D((20, 20), 30, 0.7)
    warped = cv2.warpAffine(expected, affine, (256, 256)).astype(int)
    assert np.abs(frame.crop(affine, 256) - warped).max() <= 1
    assert np.abs(frame.warp_thumbnail(affine, (256, 256)) - warped).mean() < 1
    assert np.array_equal(frame.get_rgb(), expected)


def test_hdr_supports_non_square_pixels_and_rgb_planes():
    (reference,) = sample_frames(encode_hdr(load_portrait(), PQ)).frames
    run_ffmpeg("-i hdr.mov -vf zscale=m=gbr:r=pc,format=gbrp10le -c:v ffv1 -color_trc", PQ, "rgb.mkv")
    assert np.abs(sample_frames("rgb.mkv").frames[0].astype(int) - reference).mean() < 1.5
    (wide,) = sample_frames(encode_hdr(load_portrait(), PQ, post_filter="setsar=3/2")).frames
    assert np.abs(wide.astype(int) - cv2.resize(reference, (600, 400))).mean() < 1
