"""The lossless `compact` codec: channel and row differences, compressed with zstd."""

import threading

import numpy as np
import zstandard

# Long matches only: the differences are noise-like, and plain Huffman coding of them decodes fastest.
_PARAMETERS = zstandard.ZstdCompressionParameters(compression_level=1, min_match=7, hash_log=6)
_ROWS_PER_BAND = 16


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress_image(image: np.ndarray) -> bytes:
    """Compress an RGB image or a greyscale mask."""
    if image.ndim == 3:
        red, green, blue = np.moveaxis(image, -1, 0)
        image = np.stack([green, red - green, blue - green], axis=1)
    differences = image.copy()
    differences[1:] -= image[:-1]
    planes = np.moveaxis(differences, 0, -2)
    return _contexts.compressor.compress(np.ascontiguousarray(planes).data)


def decompress_image(compressed: bytes | memoryview, out: np.ndarray) -> None:
    """Decompress into `out`. Raise ValueError if the data is invalid or has a different size."""
    height, width = out.shape[:2]
    planes = np.empty((out.size // (height * width), height, width), np.uint8)
    try:
        byte_count = _contexts.decompressor.stream_reader(compressed).readinto(planes.data.cast("B"))
    except zstandard.ZstdError as error:
        raise ValueError(error) from error
    if byte_count != out.size:
        raise ValueError(f"{byte_count} bytes of pixels, expected {out.size}")
    _accumulate_rows(planes)
    if out.ndim == 2:
        out[:] = planes[0]
        return
    planes[1:] += planes[0]
    out[..., 1], out[..., 0], out[..., 2] = planes


def _accumulate_rows(planes: np.ndarray) -> None:
    """Compute `cumsum` over rows in bands. `np.cumsum` iterates by column and is ten times slower."""
    band = _ROWS_PER_BAND
    for row in range(1, band):
        rows = planes[:, row::band]
        rows += planes[:, row - 1 :: band][:, : rows.shape[1]]
    for top in range(band, planes.shape[1], band):
        planes[:, top : top + band] += planes[:, top - 1 : top]
