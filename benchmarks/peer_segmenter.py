"""Time pymeanshift, in an environment with NumPy 1. Prints the mean seconds per image."""

import argparse
import time

import numpy as np
from PIL import Image


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+")
    return parser


def main(arguments):
    import pymeanshift

    images = [np.asarray(Image.open(path).convert("RGB")) for path in arguments.images]
    start_time = time.perf_counter()
    for pixels in images:
        pymeanshift.segment(pixels, spatial_radius=3, range_radius=10, min_density=300)
    print((time.perf_counter() - start_time) / len(images))


if __name__ == "__main__":
    main(build_parser().parse_args())
