"""HDR frames, as phones record them, mapped to ordinary ones. FFmpeg's scaler takes seconds to set this up."""

import functools

import numpy as np

PQ, HLG = 16, 18  # a frame's color_trc
_BT2020 = 9  # a frame's color_primaries
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_REFERENCE_WHITE_NITS = 203
_KNEE = 0.6  # light above this share of reference white is compressed
_DISPLAY_GAMMA = 2.4


def tone_map(rgb16: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    light = _linear_light(transfer)[rgb16]
    if primaries == _BT2020:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    excess = np.maximum(light - _KNEE, 0)
    light += excess / (1 + excess / (1 - _KNEE)) - excess
    return (255 * light ** (1 / _DISPLAY_GAMMA) + 0.5).astype(np.uint8)


@functools.cache
def _linear_light(transfer: int) -> np.ndarray:
    """Each 16-bit code's light, with reference white at 1, by the curves of ITU-R BT.2100."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    return (nits / _REFERENCE_WHITE_NITS).astype(np.float32)
