"""The reading order of detected lines."""

import numpy as np

from cutline.ocr.result import Boxes

_MAX_CELL_ASPECT_RATIO = 8  # a longer line is prose, which continues on the line below


def sort_reading_order(boxes: Boxes) -> list[int]:
    """Order `boxes` from the top left, keeping paragraphs and table rows together."""
    x, y, length, height, _ = boxes.T
    # The matrices are [current line, next line]. An infinite cost rules a transition out.
    dy = (y - y[:, None]) / np.maximum(height, height[:, None])
    dx = x - x[:, None]
    overlaps = abs(dx) < (length + length[:, None]) / 2 - height
    has_similar_height = abs(np.log(height / height[:, None])) < 0.5
    paragraph_costs = np.where((dy > 0.4) & (dy < 1.5) & overlaps & has_similar_height, dy, np.inf)
    is_cell = length < _MAX_CELL_ASPECT_RATIO * height
    row_costs = np.where((abs(dy) <= 0.4) & is_cell & is_cell[:, None], dx, np.inf)

    is_remaining, order = np.ones(len(boxes), bool), list[int]()
    while is_remaining.any():
        topmost = np.where(is_remaining, y, np.inf).argmin()
        # By priority: the same table row, the same paragraph, then the top left remaining line.
        transitions = [row_costs[order[-1]], paragraph_costs[order[-1]]] if order else []
        transitions.append(np.where(y <= y[topmost] + height[topmost] / 2, x, np.inf))
        index = next(
            remaining_costs.argmin()
            for costs in transitions
            if (remaining_costs := np.where(is_remaining, costs, np.inf)).min() < np.inf
        )
        if is_cell[index]:  # start at the leftmost cell of its row
            index = np.where(is_remaining, row_costs[index], np.inf).argmin()
        order.append(int(index))
        is_remaining[index] = False
    return order
