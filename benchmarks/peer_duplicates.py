"""Duplicates in a directory, by cleanvision or imagededup. Prints pairs of paths as JSON."""

import argparse
import itertools
import json
from pathlib import Path


def run_cleanvision(paths):
    from cleanvision import Imagelab

    imagelab, issue_types = Imagelab(filepaths=paths), ("exact_duplicates", "near_duplicates")
    imagelab.find_issues({issue_type: {} for issue_type in issue_types}, verbose=False)
    groups = (group for issue_type in issue_types for group in imagelab.info[issue_type]["sets"])
    return {"default": [pair for group in groups for pair in itertools.combinations(group, 2)]}


def run_imagededup(paths):
    """Use several Hamming distance thresholds, so that the best can be quoted."""
    from imagededup.methods import PHash

    hasher = PHash(verbose=False)
    hashes = {path: hasher.encode_image(path) for path in paths}
    matches = hasher.find_duplicates(encoding_map=hashes, max_distance_threshold=14, scores=True)
    return {
        f"phash {max_distance}": [
            (path, other)
            for path, neighbors in matches.items()
            for other, distance in neighbors
            if distance <= max_distance
        ]
        for max_distance in (4, 6, 8, 10, 12, 14)
    }


PEERS = {"cleanvision": run_cleanvision, "imagededup": run_imagededup}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("directory", type=Path)
    return parser


def main():
    arguments = build_parser().parse_args()
    paths = [str(path) for path in sorted(arguments.directory.iterdir()) if path.stem != "metadata"]
    print("\n" + json.dumps(PEERS[arguments.peer](paths)))


if __name__ == "__main__":
    main()
