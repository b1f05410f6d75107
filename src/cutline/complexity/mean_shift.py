"""Mean-shift segmentation (Comaniciu and Meer, 2002), with the steps and limits of EDISON.

Each pixel converges to a mode of the joint spatial and color density. Adjacent pixels with one mode
form a region, regions of similar color merge, and each small region then merges with the adjacent
region that is nearest in color.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Colors = NDArray[np.float32]
Labels = NDArray[np.int32]

_BRIGHT_LIGHTNESS = 80.0  # above this L*, a difference in lightness counts double
_CONVERGENCE_THRESHOLD, _MAX_ITERATIONS = 0.01, 100
_MODE_TOLERANCE = 1.0
_MAX_MERGE_ROUNDS = 10
_ONE = np.float32(1)  # a Python literal would promote the inner loop to float64

_compile_kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


def segment_image(luv: Colors, spatial_radius: int, range_radius: float, min_size: int) -> Labels:
    """Map L*u*v* pixels [height, width, 3] to region indices [height, width], in raster order."""
    modes = _find_modes(
        luv / np.float32(range_radius), spatial_radius, np.float32(_BRIGHT_LIGHTNESS / range_radius)
    )
    labels = _label_components(modes, np.float32(_MODE_TOLERANCE / range_radius))
    return np.asarray(
        _merge_regions(labels, modes.reshape(-1, 3), _BRIGHT_LIGHTNESS / range_radius, min_size)
    )


@_compile_kernel
def _find_modes(luv: Colors, radius: int, bright_lightness: np.float32) -> Colors:
    """Return each pixel's mode. Colors are in units of the range radius.

    A trajectory that reaches a converged pixel takes that pixel's mode, and the pixels along it
    that are near in color are assigned the same mode.
    """
    height, width, _ = luv.shape
    modes, converged = np.empty_like(luv), np.zeros((height, width), np.bool_)
    path = np.empty((_MAX_ITERATIONS + 1, 2), np.int32)
    radius_squared = np.float32(radius * radius)
    for row in range(height):
        for column in range(width):
            if converged[row, column]:
                continue
            y, x, (lightness, u, v) = np.float32(row), np.float32(column), luv[row, column]
            path[0, 0], path[0, 1], path_length = row, column, 1
            for _ in range(_MAX_ITERATIONS):
                weight = np.float32(4) if lightness > bright_lightness else _ONE
                count = sum_y = sum_x = sum_l = sum_u = sum_v = np.float32(0)
                left, right = max(0, int(x) - radius + 1), min(width, int(x) + radius + 1)
                for neighbor_y in range(
                    max(0, int(y) - radius + 1), min(height, int(y) + radius + 1)
                ):
                    dy, row_pixels = np.float32(neighbor_y) - y, luv[neighbor_y]
                    for neighbor_x in range(np.uint32(left), np.uint32(right)):
                        dx = np.float32(neighbor_x) - x
                        dl, du = (
                            row_pixels[neighbor_x, 0] - lightness,
                            row_pixels[neighbor_x, 1] - u,
                        )
                        dv = row_pixels[neighbor_x, 2] - v
                        in_range = weight * dl * dl + du * du + dv * dv < _ONE
                        in_window = np.float32(in_range & (dy * dy + dx * dx < radius_squared))
                        count += in_window
                        sum_y, sum_x = sum_y + in_window * dy, sum_x + in_window * dx
                        sum_l, sum_u = sum_l + in_window * dl, sum_u + in_window * du
                        sum_v += in_window * dv
                scale = _ONE / max(count, _ONE)
                y, x = y + sum_y * scale, x + sum_x * scale
                lightness, u, v = lightness + sum_l * scale, u + sum_u * scale, v + sum_v * scale
                squared_shift = (
                    (sum_y**2 + sum_x**2) / radius_squared + weight * sum_l**2 + sum_u**2 + sum_v**2
                )
                if squared_shift * scale * scale < _CONVERGENCE_THRESHOLD:
                    break
                pixel_y, pixel_x = int(y + np.float32(0.5)), int(x + np.float32(0.5))
                color = luv[pixel_y, pixel_x]
                if (color[0] - lightness) ** 2 + (color[1] - u) ** 2 + (color[2] - v) ** 2 < 0.5:
                    if converged[pixel_y, pixel_x]:
                        lightness, u, v = modes[pixel_y, pixel_x]
                        break
                    path[path_length, 0], path[path_length, 1] = pixel_y, pixel_x
                    path_length += 1
            for step in range(path_length):
                pixel_y, pixel_x = path[step, 0], path[step, 1]
                converged[pixel_y, pixel_x] = True
                (
                    modes[pixel_y, pixel_x, 0],
                    modes[pixel_y, pixel_x, 1],
                    modes[pixel_y, pixel_x, 2],
                ) = lightness, u, v
    return modes


@_compile_kernel
def _find_root(parents: Labels, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@_compile_kernel
def _union_sets(parents: Labels, first: int, second: int) -> None:
    first, second = _find_root(parents, first), _find_root(parents, second)
    parents[max(first, second)] = min(first, second)


@_compile_kernel
def _number_sets(parents: Labels) -> Labels:
    """Number the sets of a union-find forest, in which every parent precedes its children."""
    set_indices, count = np.empty_like(parents), 0
    for node in range(len(parents)):
        if parents[node] == node:
            set_indices[node] = count
            count += 1
        else:
            set_indices[node] = set_indices[parents[node]]
    return set_indices


@_compile_kernel
def _label_components(modes: Colors, tolerance: np.float32) -> Labels:
    height, width, _ = modes.shape
    parents = np.arange(height * width, dtype=np.int32)
    for y in range(height):
        for x in range(width):
            for neighbor_y, neighbor_x in ((y, x - 1), (y - 1, x - 1), (y - 1, x), (y - 1, x + 1)):
                if neighbor_y >= 0 and 0 <= neighbor_x < width:
                    max_difference = np.float32(0)
                    for channel in range(3):
                        max_difference = max(
                            max_difference,
                            abs(modes[y, x, channel] - modes[neighbor_y, neighbor_x, channel]),
                        )
                    if max_difference < tolerance:
                        _union_sets(parents, y * width + x, neighbor_y * width + neighbor_x)
    return np.asarray(_number_sets(parents)).reshape(height, width)


@_compile_kernel
def _find_adjacent_pairs(labels: Labels) -> Labels:
    """Return the indices [pairs, 2] of adjacent regions, with repeats."""
    height, width = labels.shape
    pairs, count = np.empty((2 * labels.size, 2), np.int32), 0
    for y in range(height):
        for x in range(width):
            for other in (labels[y, min(x + 1, width - 1)], labels[min(y + 1, height - 1), x]):
                pairs[count, 0], pairs[count, 1] = labels[y, x], other
                count += other != labels[y, x]
    return pairs[:count]


@_compile_kernel
def _merge_regions(labels: Labels, modes: Colors, bright_lightness: float, min_size: int) -> Labels:
    pairs, flat_labels = _find_adjacent_pairs(labels), labels.ravel()
    regions = np.arange(flat_labels.max() + 1, dtype=np.int32)
    colors, sizes = _average_groups(flat_labels, modes, np.ones(len(flat_labels), np.float32))
    round_count = 0
    while len(pairs) and (round_count < _MAX_MERGE_ROUNDS or sizes.min() < min_size):
        parents = np.arange(len(sizes), dtype=np.int32)
        if round_count < _MAX_MERGE_ROUNDS:
            _union_similar_regions(parents, pairs, colors, bright_lightness)
        else:
            _union_small_regions(parents, pairs, colors, sizes < min_size)
        set_indices = _number_sets(parents)
        round_count = (
            round_count + 1
            if set_indices.max() + 1 < len(sizes)
            else max(round_count, _MAX_MERGE_ROUNDS)
        )
        colors, sizes = _average_groups(set_indices, colors, sizes)
        regions, count = set_indices[regions], 0
        for pair in range(len(pairs)):
            first, second = set_indices[pairs[pair, 0]], set_indices[pairs[pair, 1]]
            pairs[count, 0], pairs[count, 1] = first, second
            count += first != second
        pairs = pairs[:count]
    return regions[flat_labels].reshape(labels.shape)


@_compile_kernel
def _union_similar_regions(
    parents: Labels, pairs: Labels, colors: Colors, bright_lightness: float
) -> None:
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0], pairs[pair, 1]
        weight = 4 if min(colors[first, 0], colors[second, 0]) > bright_lightness else 1
        if _compute_squared_distance(colors, first, second, weight) < 0.25:
            _union_sets(parents, first, second)


@_compile_kernel
def _union_small_regions(
    parents: Labels, pairs: Labels, colors: Colors, is_small: NDArray[np.bool_]
) -> None:
    nearest, min_distances = parents.copy(), np.full(len(parents), 1e30)
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0], pairs[pair, 1]
        distance = _compute_squared_distance(colors, first, second, 1)
        for region, other in ((first, second), (second, first)):
            if is_small[region] and distance < min_distances[region]:
                nearest[region], min_distances[region] = other, distance
    for region in range(len(parents)):
        _union_sets(parents, region, nearest[region])


@_compile_kernel
def _compute_squared_distance(colors: Colors, first: int, second: int, weight: int) -> float:
    total = weight * (colors[first, 0] - colors[second, 0]) ** 2
    for channel in (1, 2):
        total += (colors[first, channel] - colors[second, channel]) ** 2
    return float(total)


@_compile_kernel
def _average_groups(groups: Labels, colors: Colors, sizes: Colors) -> tuple[Colors, Colors]:
    sums = np.zeros((groups.max() + 1, 4))
    for node in range(len(groups)):
        for channel in range(3):
            sums[groups[node], channel] += colors[node, channel] * sizes[node]
        sums[groups[node], 3] += sizes[node]
    return (sums[:, :3] / sums[:, 3:]).astype(np.float32), sums[:, 3].astype(np.float32)
