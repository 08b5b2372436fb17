"""Tone mapping of HDR video (HLG and PQ), which looks desaturated if it is decoded as SDR.

The signal is linearised with HDR reference white (ITU-R BT.2408) as SDR white, converted to BT.709 primaries,
highlight-compressed and gamma-encoded. The mapping is constant and per pixel, so any region can be converted alone.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Self

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange

from .yuv import LUMA_WEIGHTS, build_yuv_matrix, get_planes

_PQ, _HLG = 16, 18  # FFmpeg's tags for transfer functions
_WHITE_NITS = 203
_KNEE = 0.7
"""The fraction of reference white above which highlights are compressed."""
_SDR_GAMMA = 2.4
# BT.2100 applies HLG's system gamma to luminance, and FFmpeg's zscale to each channel, which saturates skin by 15%
# more. No tag identifies the convention of a file, so half of the gamma is applied in each way.
_HLG_GAMMA, _HLG_CHANNEL_GAMMA, _HLG_PEAK = 1.2, 1.1, 1000 / _WHITE_NITS
_UINT16_MAX = 65535  # transfer curves are 16-bit lookup tables

# The chromaticities of red, green and blue, by FFmpeg's tag: BT.709, BT.2020 and Display P3.
_BT709, _BT2020 = 1, 9
_PRIMARIES = {
    _BT709: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}
_D65 = (0.3127, 0.329)
_PLANAR_YUV = re.compile(r"yuv[aj]?4(44|22|20)p(\d+le)?")


@dataclass(frozen=True)
class Hdr:
    planes: list[np.ndarray]
    black: tuple[int, int, int]
    signal_matrix: np.ndarray
    """A 3x4 matrix from the planes to non-linear RGB in 16 bits."""
    transfer: int
    primaries: int

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Self | None:
        """Return None for an SDR frame."""
        transfer = frame.color_trc
        if transfer not in (_PQ, _HLG):
            return None
        primaries = frame.color_primaries if frame.color_primaries in _PRIMARIES else _BT2020
        if _PLANAR_YUV.fullmatch(frame.format.name):
            black, matrix = _get_yuv_coding(frame)
        else:
            frame = frame.reformat(format="gbrp16le", threads=1)
            black, matrix = (0, 0, 0), np.eye(3)[[2, 0, 1]]
        return cls(get_planes(frame)[:3], black, np.c_[matrix, -matrix @ black], transfer, primaries)

    def warp(self, inverse: np.ndarray, size: tuple[int, int], border: int) -> np.ndarray:
        """Return SDR RGB. `inverse` maps output pixels to decoded pixels, and `border` is an OpenCV border mode."""
        warped = []
        for plane, black in zip(self.planes, self.black, strict=True):
            subsampling = np.round(np.divide(self.planes[0].shape, plane.shape))[::-1]
            plane_affine = inverse / subsampling[:, None]
            plane_affine[1, 2] += (
                1 / subsampling[1] - 1
            ) / 2  # chroma is sited between rows, on the left column
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            warped.append(cv2.warpAffine(plane, plane_affine, size, None, flags, border, black))
        signal: np.ndarray = cv2.transform(
            cv2.merge(warped).astype(np.uint16, copy=False), self.signal_matrix
        )
        light = cv2.transform(
            _build_light_table(self.transfer).take(signal), _build_bt709_matrix(self.primaries)
        )
        if self.transfer == _PQ:
            return _to_sdr(light, 1)
        luminance = cv2.transform(light, build_yuv_matrix(*LUMA_WEIGHTS[_BT709])[:1]).clip(min=0)
        return _to_sdr(light, _HLG_PEAK * luminance ** (_HLG_GAMMA / _HLG_CHANNEL_GAMMA - 1))


def _get_yuv_coding(frame: av.VideoFrame) -> tuple[tuple[int, int, int], np.ndarray]:
    """Return each plane's black level, and the matrix from black-subtracted YUV to 16-bit RGB."""
    step = 1 << frame.format.components[0].bits - 8
    if frame.color_range == ColorRange.JPEG:
        black, spans = 0, np.full((3, 1), 256 * step - 1)
    else:
        black, spans = 16 * step, np.array([[219], [224], [224]]) * step
    is_tagged = frame.colorspace in LUMA_WEIGHTS and frame.colorspace != 2
    yuv_matrix = build_yuv_matrix(*LUMA_WEIGHTS[frame.colorspace] if is_tagged else (0.2627, 0.0593))
    return (black, 128 * step, 128 * step), np.linalg.inv(yuv_matrix * spans) * _UINT16_MAX


@cache
def _build_light_table(transfer: int) -> np.ndarray:
    """Tabulate linear light per ITU-R BT.2100, where 1 is reference white for PQ and peak white for HLG."""
    signal = np.linspace(0, 1, _UINT16_MAX + 1)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        return (nits / _WHITE_NITS).astype(np.float32)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return (np.where(signal <= 0.5, signal**2 / 3, bright) ** _HLG_CHANNEL_GAMMA).astype(np.float32)


@cache
def _build_bt709_matrix(primaries: int) -> np.ndarray:
    def to_xyz(tag: int) -> np.ndarray:
        *colours, white = ((x / y, 1, (1 - x - y) / y) for x, y in (*_PRIMARIES[tag], _D65))
        return np.transpose(colours) * np.linalg.solve(np.transpose(colours), white)

    return np.linalg.solve(to_xyz(_BT709), to_xyz(primaries))


def _to_sdr(light: np.ndarray, exposure: np.ndarray | int) -> np.ndarray:
    """Apply Reinhard's curve above the knee. The brightest channel sets a pixel's gain, which preserves hue."""
    peak = (exposure * np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2])).clip(min=_KNEE)
    gain = exposure * (1 - (1 - _KNEE) ** 2 / (peak + (1 - 2 * _KNEE))) / peak
    levels: np.ndarray = cv2.multiply(light, cv2.merge([gain] * 3), scale=_UINT16_MAX, dtype=cv2.CV_16U)
    return _build_gamma_table().take(levels)


@cache
def _build_gamma_table() -> np.ndarray:
    return np.round(255 * np.linspace(0, 1, _UINT16_MAX + 1) ** (1 / _SDR_GAMMA)).astype(np.uint8)
