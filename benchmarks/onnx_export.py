"""An ONNX export of ViT-B/16 + GPT-2, and the pretrained model, compared with their peers."""

import argparse
import dataclasses
from pathlib import Path

from captioning import time_captioning, time_peer_captioning, write_large_photos
from harness import add_parts_argument, measure_cutline, measure_seconds, print_metrics, run_parts
from peer_captioner import NEW_TOKEN_COUNT, measure_median_seconds

import cutline
from cutline.inference.pretrained_model import DEFAULT_MODEL, DEFAULT_PROMPT

SCORED_IMAGE_COUNT, COMPARED_IMAGE_COUNT = 200, 100


def force_caption_length(model):
    """Disable the end-of-sequence token, so that every caption is as long as the peers'."""
    constraints = dataclasses.replace(
        model.captioner.constraints, eos_token_id=-1, max_length=NEW_TOKEN_COUNT
    )
    model.captioner = dataclasses.replace(model.captioner, constraints=constraints)
    return model


def benchmark_export(arguments):
    for precision in ("float", "int8"):
        output = arguments.work / precision
        flags = "--data", arguments.data, "--precision", precision, "--pictures", 250, "--overwrite"
        run = measure_cutline("export", arguments.model, "-o", output, *flags, "--json")
        print_metrics(
            f"export {precision}",
            seconds=run.seconds,
            bytes=run.json["bytes"],
            cost=run.json["cost"],
        )


def benchmark_quality(arguments):
    for precision in ("float", "int8"):
        scores = cutline.evaluate(arguments.work / precision, arguments.data).scores
        print_metrics(f"{precision} export, test", **scores)


def benchmark_torch_parity(arguments):
    """A model that is exported in the transformers format runs in torch."""
    cutline.export(arguments.model, arguments.work / "torch", format="transformers", overwrite=True)
    samples = cutline.read_dataset(arguments.data).select_split("test").items
    paths = [sample.path for sample in samples[:COMPARED_IMAGE_COUNT]]
    captions = [cutline.load(arguments.work / name).caption(paths) for name in ("float", "torch")]
    identical_count = sum(map(str.__eq__, *captions))
    print_metrics("float export and torch", identical=identical_count, images=len(paths))


def benchmark_speed(arguments):
    pairs_path, photos = write_large_photos(arguments, 96)
    peer_seconds = time_peer_captioning(
        pairs_path, arguments.work / "peers", arguments.optimum_python
    )
    seconds = time_captioning(force_caption_length(cutline.load(arguments.work / "int8")), photos)
    speedups = {mode: peer_seconds[mode] / seconds[mode] for mode in seconds}
    print_metrics("int8 export", seconds=seconds, speedup=speedups)


def benchmark_pretrained_quality(arguments):
    dataset = cutline.read_dataset(arguments.data)
    subset = dataset.with_items(dataset.select_split("test").items[:SCORED_IMAGE_COUNT])
    for name, model in (("pretrained", cutline.load()), ("trained", arguments.trained)):
        if model:
            scores = cutline.evaluate(model, subset).scores
            print_metrics(f"{name}, {SCORED_IMAGE_COUNT} test images", **scores)


def benchmark_pretrained_speed(arguments):
    """Both sides use one tile, greedy decoding, the same prompt and the same number of tokens."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    _, photos = write_large_photos(arguments, 16)
    processor = AutoProcessor.from_pretrained(
        DEFAULT_MODEL, do_image_splitting=False, size={"longest_edge": 512}
    )
    peer = AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).eval()
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DEFAULT_PROMPT}]}
    ]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

    @torch.inference_mode()
    def caption_with_peer(paths):
        images = [[cutline.load_picture(path)] for path in paths]
        inputs = processor(text=[prompt] * len(paths), images=images, return_tensors="pt")
        peer.generate(**inputs, min_new_tokens=NEW_TOKEN_COUNT, max_new_tokens=NEW_TOKEN_COUNT)

    single_batches = [[photo] for photo in photos[:6]]
    peer_seconds = {
        "single": measure_median_seconds(caption_with_peer, single_batches),
        "batch": measure_median_seconds(caption_with_peer, [photos[:1], photos[:8]]) / 8,
    }
    model = force_caption_length(cutline.load())
    seconds = {"single": measure_median_seconds(model.caption, single_batches)}
    model.caption(photos[:2])  # reopens the ONNX sessions with one thread each
    seconds["batch"] = measure_seconds(model.caption, photos) / len(photos)
    print_metrics(
        "pretrained",
        seconds=seconds,
        peer_seconds=peer_seconds,
        speedup={
            mode: min(peer_seconds[mode], peer_seconds["single"]) / seconds[mode]
            for mode in seconds
        },
        whole_process_seconds=measure_cutline("caption", photos[0], repeats=3).seconds,
    )


PARTS = {
    "export": benchmark_export,
    "quality": benchmark_quality,
    "torch-parity": benchmark_torch_parity,
    "speed": benchmark_speed,
    "pretrained-quality": benchmark_pretrained_quality,
    "pretrained-speed": benchmark_pretrained_speed,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the Flickr8k directory")
    parser.add_argument("model", type=Path, help="a model trained on it with --recipe vit-gpt2")
    parser.add_argument("work", type=Path, help="a new directory for exports")
    parser.add_argument("--trained", type=Path, help="a model to compare with the pretrained one")
    parser.add_argument("--optimum-python", help="the Python of an environment that has optimum")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
