"""Stills are decoded as an image viewer displays them."""

import os
import random
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from ffkit.core.errors import UnreadableVideoError
from ffkit.media.images import read_image

RGB = np.kron(np.random.default_rng(0).integers(30, 220, (2, 3, 3)), np.ones((16, 16, 1))).astype(np.uint8)


def read_still(path):
    return read_image(Path(path))[0]


@pytest.mark.parametrize("name", ["a.png", "a.BMP", "a.webp", "a.tif", "png_inside.jpg"])
def test_lossless_formats_round_trip(name):
    Image.fromarray(RGB).save(name, "PNG" if "png" in name else None, lossless=True)
    assert np.array_equal(read_still(name), RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_opencv(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save("a.jpg", exif=exif)
    assert np.abs(read_still("a.jpg").astype(int) - cv2.imread("a.jpg")[..., ::-1]).max() <= 2
    for name in ("a.tif", "a.avif"):
        Image.fromarray(RGB).save(name, exif=exif.tobytes())
        assert np.abs(read_still(name).astype(int) - read_still("a.jpg")).mean() < 8, name


def test_threads_do_not_change_warning_filters():
    Image.fromarray(RGB).save("a.png")
    expected = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(rgb, RGB) for rgb, _ in pool.map(read_image, [Path("a.png")] * 200))
    assert warnings.filters == expected


@pytest.mark.parametrize(("tag_type", "count"), [(2, 1), (3, 0), (5, 0), (11, 1), (99, 1)])
def test_malformed_exif_tag_is_ignored(tag_type, count):
    orientation = struct.pack(">2HI2H", 0x0112, 3, 1, 6, 0)
    malformed_tag = struct.pack(">2H2I", 0x0128, tag_type, count, 0x41414141)
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + orientation + malformed_tag + bytes(4)
    Image.fromarray(RGB).save("a.webp", lossless=True, exif=exif)
    assert np.array_equal(read_still("a.webp"), np.rot90(RGB, -1))


def test_grey_alpha_cmyk_and_16_bit_images_convert_to_rgb():
    grey = RGB[..., [0, 0, 0]]
    cv2.imwrite("grey.png", RGB[..., 0])
    cv2.imwrite("grey16.png", RGB[..., 0].astype(np.uint16) * 257)
    cv2.imwrite("rgb16.png", RGB[..., ::-1].astype(np.uint16) * 257)
    Image.fromarray(np.dstack([RGB, np.full(RGB.shape[:2], 51, np.uint8)])).save("alpha.png")
    Image.fromarray(RGB).convert("CMYK").save("cmyk.jpg", quality=100)
    expected = {"grey.png": grey, "grey16.png": grey, "rgb16.png": RGB, "cmyk.jpg": RGB}
    for name in ("grey", "grey16", "rgb16"):
        cv2.imwrite(f"{name}.tif", cv2.imread(f"{name}.png", cv2.IMREAD_UNCHANGED))
        expected[f"{name}.tif"] = expected[f"{name}.png"]
    for name, pixels in (expected | {"alpha.png": 0.2 * RGB + 0.8 * 255}).items():
        assert np.abs(read_still(name).astype(int) - pixels).max() <= 1, name


def build_png_header(side):
    chunks = (b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0), b"IDAT")
    parts = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0", "not a JPEG"),
        (cv2.imencode(".jpg", RGB)[1].tobytes()[:-60], "truncated"),
        *((build_png_header(side), "limit of 67,108,864 pixels") for side in (9000, 12000, 60000)),
        (cv2.imencode(".tif", np.float32(RGB[..., 0] / 255))[1].tobytes(), "32-bit"),
        (None, "not a regular file"),
    ],
    ids=range(8),
)
def test_invalid_image_raises_with_its_cause(content, reason):
    os.mkfifo("a.png") if content is None else Path("a.png").write_bytes(content)
    with pytest.raises(UnreadableVideoError, match=reason):
        read_still("a.png")


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.bmp", "a.tif", "a.avif"])
def test_mutated_images_decode_or_raise_with_a_reason(name):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation
    Image.fromarray(RGB).save(name, exif=exif)
    original, rng = Path(name).read_bytes(), random.Random(0)
    assert read_still(name).size == RGB.size
    decoded_count = 0
    for _ in range(300):
        content = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            content[rng.randrange(min(len(content), rng.choice((64, 10**6))))] = rng.randrange(256)
        Path(name).write_bytes(content[: rng.choice((None, None, rng.randrange(len(content))))])
        try:
            pixels = read_still(name)
        except UnreadableVideoError as error:
            assert error.reason
        else:
            assert pixels.dtype == np.uint8 and pixels.shape[2:] == (3,)
            decoded_count += 1
    assert 5 <= decoded_count <= 295
