"""Frequency analysis of a face and of SFDT's learned filters."""

import numpy as np
import torch
from torch import nn

from sfdt_model.nn.dynamic_filter import DynamicFilter

CUTOFF_CYCLES = 12


def split_frequencies(
    crop: np.ndarray, cutoff_cycles: float = CUTOFF_CYCLES
) -> tuple[np.ndarray, np.ndarray]:
    """Split a face into low and high frequencies with a Gaussian filter, which does not ring.

    Args:
        crop: An H x W x 3 face.
        cutoff_cycles: The frequency, in cycles per face, at which the gain is 0.5.

    Returns:
        The low and the high frequencies, as float arrays whose sum is `crop`.
    """
    height, width = crop.shape[:2]
    mirrored = np.pad(crop.astype(float), ((0, height), (0, width), (0, 0)), "symmetric")  # no wrap-around
    vertical, horizontal = np.fft.fftfreq(2 * height, 1 / height), np.fft.rfftfreq(2 * width, 1 / width)
    gain = 0.5 ** (np.add.outer(vertical**2, horizontal**2) / cutoff_cycles**2)
    low = np.fft.irfft2(np.fft.rfft2(mirrored, axes=(0, 1)) * gain[..., None], axes=(0, 1))[:height, :width]
    return low, crop - low


def compute_log_spectrum(crop: np.ndarray) -> np.ndarray:
    """Return the log magnitude spectrum of the brightness, with frequency 0 at the centre."""
    return np.log1p(np.abs(np.fft.fftshift(np.fft.fft2(crop.mean(axis=2)))))


def filter_gains(model: nn.Module) -> np.ndarray | None:
    """Return each learned filter's gain, with frequency 0 at the centre. None if `model` has no such filters."""
    for module in model.modules():
        if isinstance(module, DynamicFilter):
            half = torch.view_as_complex(module.filters.detach().float().cpu().contiguous())
            side = half.shape[1]
            kernels = torch.fft.irfft2(half, s=(side, side))  # restores the redundant half
            return torch.fft.fftshift(torch.fft.fft2(kernels).abs(), dim=(1, 2)).numpy()
    return None
