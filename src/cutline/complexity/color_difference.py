"""sRGB to CIELAB conversion, and the CIEDE2000 color difference (Sharma, Wu and Dalal, 2005)."""

import numpy as np

_XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_D65_WHITE_POINT = (0.95047, 1.0, 1.08883)


def convert_rgb_to_lab(rgb: np.ndarray) -> np.ndarray:
    """Convert sRGB [count, 3], from 0 to 1, to L*a*b* [count, 3]."""
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = linear @ _XYZ_FROM_RGB.T / _D65_WHITE_POINT
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return np.column_stack([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def compute_ciede2000(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the differences [n, m] between L*a*b* colors [n, 3] and [m, 3]."""
    (l1, a1, b1), (l2, a2, b2) = first.T[:, :, None], second.T[:, None, :]
    a_scale = 1.5 - _compute_chroma_weight((np.hypot(a1, b1) + np.hypot(a2, b2)) / 2) / 2
    (c1, h1), (c2, h2) = (
        (np.hypot(a * a_scale, b), np.arctan2(b, a * a_scale) % (2 * np.pi))
        for a, b in ((a1, b1), (a2, b2))
    )
    # The shorter way around the hue circle. If a chroma is 0, the hue term is 0 for any angle.
    hue_difference = (h2 - h1 + np.pi) % (2 * np.pi) - np.pi
    mean_hue, mean_chroma = (h1 + hue_difference / 2) % (2 * np.pi), (c1 + c2) / 2
    hue_weight = (
        1
        - 0.17 * np.cos(mean_hue - np.radians(30))
        + 0.24 * np.cos(2 * mean_hue)
        + 0.32 * np.cos(3 * mean_hue + np.radians(6))
        - 0.20 * np.cos(4 * mean_hue - np.radians(63))
    )
    lightness_offset = ((l1 + l2) / 2 - 50) ** 2
    lightness = (l2 - l1) / (1 + 0.015 * lightness_offset / np.sqrt(20 + lightness_offset))
    chroma = (c2 - c1) / (1 + 0.045 * mean_chroma)
    hue = 2 * np.sqrt(c1 * c2) * np.sin(hue_difference / 2) / (1 + 0.015 * mean_chroma * hue_weight)
    blue_angle = np.radians(60) * np.exp(-(((np.degrees(mean_hue) - 275) / 25) ** 2))
    rotation = -2 * _compute_chroma_weight(mean_chroma) * np.sin(blue_angle)
    return np.asarray(np.sqrt(lightness**2 + chroma**2 + hue**2 + rotation * chroma * hue))


def _compute_chroma_weight(chroma: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(chroma**7 / (chroma**7 + 25**7)))
