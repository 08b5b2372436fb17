"""Image files as media: a still, or a video's frames."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from ffkit.core.errors import UnreadableVideoError
from ffkit.core.image_names import IMAGE_FORMATS, is_image

from .base import Media, Metadata
from .container import MAX_PIXELS, open_regular_file
from .frame import Frame
from .video import Video

_DECODER_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
    ArithmeticError,
    struct.error,
)
_MAX_FILE_BYTES = 5 * MAX_PIXELS  # Pillow reads a WebP file whole
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Images(Media):
    """One frame per file, in the order of `paths`. An unreadable file is skipped and recorded as `damage`."""

    def __init__(self, paths: Sequence[Path]):
        self._paths = paths
        self.metadata = Metadata(frame_count=len(paths))

    def close(self) -> None:
        pass

    def get_frames_at(self, indices: Iterable[int]) -> Iterator[Frame]:
        for index in sorted({int(index) for index in indices if 0 <= index < len(self._paths)}):
            try:
                rgb, codec = read_image(self._paths[index])
            except UnreadableVideoError as error:
                if len(self._paths) == 1:
                    raise
                self.metadata.damage = f"{self._paths[index].name} is unreadable: {error.reason}"
                continue
            if not self.metadata.codec:
                self.metadata.size, self.metadata.codec = (rgb.shape[1], rgb.shape[0]), codec
            yield Frame(index, rgb)
        if self.metadata.damage and not self.metadata.codec:
            raise UnreadableVideoError(self._paths[0].parent, self.metadata.damage)


def open_media(files: Sequence[Path], known_frame_count: int = 0, threads: int = 1) -> Media:
    """Open a video, a still, or the frames of a video as image files.

    Args:
        files: One video file, or image files, as determined by the first file's suffix.
        known_frame_count: The frame count from an earlier decode of the video, or 0.
        threads: The number of decoding threads. It does not affect the pixels.

    Returns:
        The media, as a context manager.
    """
    return Images(files) if is_image(files[0].name) else Video(files[0], known_frame_count, threads)


def read_image(path: Path) -> tuple[np.ndarray, str]:
    """Decode an image file to upright RGB uint8 on white. Also return the format's name. Thread-safe."""
    with open_regular_file(path, buffering=1 << 16, max_bytes=_MAX_FILE_BYTES) as file:
        try:
            with Image.open(file, formats=IMAGE_FORMATS) as image:
                if image.mode in ("I", "F"):
                    raise UnreadableVideoError(
                        path, "its samples are signed or 32-bit, so their range is unknown"
                    )
                if image.width * image.height <= MAX_PIXELS:
                    return _to_rgb(_apply_orientation(image)), str(image.format).lower()
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            pass
        except Image.UnidentifiedImageError:
            raise UnreadableVideoError(path, "it is not a JPEG, PNG, WebP, BMP, TIFF or AVIF image") from None
        except (*_DECODER_ERRORS, ImageCms.PyCMSError) as error:
            raise UnreadableVideoError(path, f"the image is damaged or truncated ({error})") from error
    raise UnreadableVideoError(path, f"it exceeds the limit of {MAX_PIXELS:,} pixels")


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not rewrite the other tags, which fails on malformed ones."""
    image.load()  # for a TIFF, this applies and removes the tag
    method = _ORIENTATION_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if method is None else image.transpose(method)


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow clips instead of scaling
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        cmyk, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, cmyk, srgb, outputMode="RGB") or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
