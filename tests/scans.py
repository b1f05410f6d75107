"""Synthetic scans whose class is a small symbol, and simulated photos of scans."""

from unittest import mock

import cv2
import numpy as np
from PIL import Image, ImageDraw

import cutline
from cutline.classification import mark_training, member_training

PHOTO_SIZE = (900, 800)


def create_photo(path, seed, degrees=0):
    """Return a photo of the scan on a textured table, and the scan's true corners in pixels."""
    rng, scan = np.random.default_rng(seed), np.asarray(cutline.load_picture(path))
    frame = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * scan.shape[1::-1]
    angle = np.radians(degrees + rng.uniform(-12, 12))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = (frame - frame.mean(0)) @ rotation * rng.uniform(420, 560) / len(scan)
    corners += np.array(PHOTO_SIZE) / 2 + rng.uniform(-30, 30, 2) + rng.uniform(-14, 14, (4, 2))
    table = cv2.resize(rng.integers(30, 90, (40, 6, 3), np.uint8), PHOTO_SIZE)
    homography = cv2.getPerspectiveTransform(np.float32(frame), np.float32(corners))
    cv2.warpPerspective(scan, homography, PHOTO_SIZE, table, borderMode=cv2.BORDER_TRANSPARENT)
    return Image.fromarray(table), corners


def write_marked_scans(directory, count=100):
    """Write two classes that differ only in the direction of a bar in the top right corner."""
    rng = np.random.default_rng(0)
    for label, bar in {"flat": (110, 25, 134, 33), "upright": (118, 17, 126, 41)}.items():
        (directory / label).mkdir(parents=True)
        for index in range(count):
            scan = Image.new("RGB", (150, 210), tuple(rng.integers(170, 256, 3).tolist()))
            artwork = Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8))
            scan.paste(artwork.resize((114, 70)), (18, 50))
            ImageDraw.Draw(scan).rectangle((6, 6, 143, 203), outline="black", width=3)
            ImageDraw.Draw(scan).rectangle(bar, "black")
            scan.save(directory / label / f"{index}.png")
    return directory


def train_on_marked_scans(data, output, encoder):
    """Train a head with a mark network, on few views."""
    views = {"per_image": 2, "min_per_class": 0, "max_per_image": 2, "max_total": 1000}
    with (
        mock.patch.object(member_training, "_MIN_IMAGES_FOR_NETWORKS", 100),
        mock.patch.object(member_training, "_HEAD_VIEWS", views | {"per_image": 1}),
        mock.patch.object(mark_training, "_VIEWS", views),
    ):
        return cutline.classify.train(data, output, encoder=encoder, settings={"colours": False})
