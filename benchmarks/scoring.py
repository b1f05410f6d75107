"""`cutline score` compared with pycocoevalcap, and its agreement with Flickr8k's expert ratings."""

import argparse
import json
import tempfile
from pathlib import Path

from harness import measure_cutline, measure_script, print_machine_info, print_metrics
from scipy.stats import kendalltau

import cutline


def compare_with_pycocoevalcap(name, predictions, references):
    command = "score", predictions, references, "--json"
    measure_cutline(*command)  # builds METEOR's index, if it is not cached
    run = measure_cutline(*command, repeats=7)
    peer = measure_script("peer_scorer.py", predictions, references)
    print_metrics(
        name,
        seconds=run.seconds,
        megabytes=run.peak_megabytes,
        peer_seconds=peer.seconds,
        speedup=peer.seconds / run.seconds,
        max_error=max(abs(run.json["scores"][key] - value) for key, value in peer.json.items()),
    )


def write_coco_files(directory, hypotheses, references):
    predictions = [{"image_id": index, "caption": text} for index, text in enumerate(hypotheses)]
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(len(hypotheses))]
    annotations = [
        {"image_id": index, "caption": caption}
        for index, captions in enumerate(references)
        for caption in captions
    ]
    paths = Path(directory, "predictions.json"), Path(directory, "references.json")
    paths[0].write_text(json.dumps(predictions))
    paths[1].write_text(json.dumps({"images": images, "annotations": annotations}))
    return paths


def benchmark_human_agreement(data, with_similarity):
    """Kendall's tau-c, with one row per rating. Candidates that are references are excluded."""
    samples = {sample.name: sample for sample in cutline.read_dataset(data).items}
    rows = []
    for line in (data / "ExpertAnnotations.txt").read_text().splitlines():
        name, caption_id, *ratings = line.split()
        source_name, _, caption_index = caption_id.partition("#")
        caption = samples[source_name].captions[int(caption_index)]
        if caption not in samples[name].captions:
            rows += [(samples[name], caption, float(rating)) for rating in ratings]
    rated_samples, captions, ratings = zip(*rows, strict=True)
    scores = cutline.References([sample.captions for sample in rated_samples]).score(captions)
    if with_similarity:
        from cutline.evaluation.image_text_similarity import compute_similarities

        scores["siglip_similarity"] = compute_similarities(
            rated_samples, captions, "auto", cutline.Reading()
        )
    taus = {name: 100 * kendalltau(scores[name], ratings, variant="c")[0] for name in scores}
    print_metrics("agreement with human ratings", rows=len(rows), **taus)


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains coco-scoring, coco-complexity, flickr8k")
    parser.add_argument("--model", type=Path, help="also compare on this model's Flickr8k captions")
    parser.add_argument("--similarity", action="store_true", help="add the SigLIP similarity")
    return parser


def main(arguments):
    print_machine_info()
    data, example = arguments.data, arguments.data / "coco-scoring"
    compare_with_pycocoevalcap(
        "COCO example", example / "predictions.json", example / "references.json"
    )
    with tempfile.TemporaryDirectory() as directory:
        lines = (data / "coco-complexity" / "captions.jsonl").read_bytes().splitlines()
        caption_lists = [json.loads(line)["captions"] for line in lines[:5000]]
        hypotheses = [captions[0] for captions in caption_lists]
        paths = write_coco_files(
            directory, hypotheses, [captions[1:] for captions in caption_lists]
        )
        compare_with_pycocoevalcap("5,000 images", *paths)
        if arguments.model:
            samples = cutline.read_dataset(data / "flickr8k").select_split("test").items
            hypotheses = cutline.load(arguments.model).caption([sample.path for sample in samples])
            paths = write_coco_files(directory, hypotheses, [sample.captions for sample in samples])
            compare_with_pycocoevalcap("Flickr8k predictions", *paths)
    benchmark_human_agreement(data / "flickr8k", arguments.similarity)


if __name__ == "__main__":
    main(build_parser().parse_args())
