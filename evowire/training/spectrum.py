"""The dominant frequency of residuals over an unevenly sampled variable."""

from typing import NamedTuple

import numpy as np

_BIN_COUNT = 256
_FFT_LENGTH = 1024  # Zero padding resolves a peak to a quarter of a period over the binned range.


class SpectralPeak(NamedTuple):
    magnitude: float
    angular_frequency: float
    phase: float


def find_spectral_peak(x: np.ndarray, residuals: np.ndarray) -> SpectralPeak:
    """Return the dominant sinusoid of `residuals` as a function of `x`, both of shape (rows,).

    It is sin(angular_frequency * x + phase), with about 1 to 64 periods in the range of `x`, and
    about 4 or more rows per period. If `x` is constant, all fields are 0.
    """
    x_min = x.min()
    bin_width = np.ptp(x) / (_BIN_COUNT - 1)
    if not bin_width > 0:
        return SpectralPeak(0.0, 0.0, 0.0)
    bin_indices = np.rint((x - x_min) / bin_width).astype(int)
    spectrum = np.fft.rfft(np.bincount(bin_indices, residuals), _FFT_LENGTH)
    start_index = _FFT_LENGTH // _BIN_COUNT
    stop_index = max(min(_FFT_LENGTH // 4, len(residuals)), start_index + 1)
    peak_index = start_index + int(np.abs(spectrum[start_index:stop_index]).argmax())
    frequency = 2 * np.pi * peak_index / _FFT_LENGTH / bin_width
    phase = np.angle(spectrum[peak_index]) + np.pi / 2 - frequency * x_min
    wrapped_phase = (phase + np.pi) % (2 * np.pi) - np.pi
    return SpectralPeak(abs(spectrum[peak_index]), frequency, wrapped_phase)
