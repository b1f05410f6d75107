"""ViT-B/16 + GPT-2 fine-tuning speed in Cutline and transformers, at the same batch size."""

import argparse
import json
import random
import time
from dataclasses import replace
from pathlib import Path

from harness import measure_script, print_machine_info, print_metrics
from peer_captioner import DEFAULT_DECODER, DEFAULT_ENCODER

import cutline


class EpochFinished(Exception):
    """Carries the throughput out of the training loop."""


class TimedObjective:
    """Wraps an objective, and stops training after the steps of the first epoch."""

    def __init__(self, objective):
        self.objective, self.steps = objective, []

    def create_batches(self, epoch):
        return self.objective.create_batches(epoch)

    def compute_loss(self, micro_batch, batch):
        self.steps.append((time.perf_counter(), len(batch)))
        return self.objective.compute_loss(micro_batch, batch)

    def validate(self):
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start_times, batch_sizes = zip(*self.steps[max(1, len(self.steps) // 4) :], strict=True)
        raise EpochFinished(sum(batch_sizes) / (time.perf_counter() - start_times[0]))


def measure_training_throughput(dataset, image_count, recipe, settings, device="cpu"):
    """Return images per second in the real training loop, after a quarter epoch of warm-up."""
    from cutline.training.auto_config import RecipeResolver
    from cutline.training.compact.trainer import CompactTrainer
    from cutline.training.distributed import ProcessGroup
    from cutline.training.loop import fit_module
    from cutline.training.recipe_loader import RecipeLayers
    from cutline.training.training_data import TrainingData

    data = TrainingData.load(dataset, None, image_count)
    config = RecipeResolver(RecipeLayers.load(recipe, settings), data).resolve()
    trainer = CompactTrainer(config, data, ProcessGroup(device))
    trainer.split_data()
    trainer.encode_data()
    trainer.create_model()
    objective = TimedObjective(trainer.objective)
    try:
        fit_module(trainer.module, objective, trainer.create_loop_config(), trainer.processes)
    except EpochFinished as finished:
        return finished.args[0]
    raise RuntimeError("The training loop ended without validating.")


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the Flickr8k directory")
    parser.add_argument("work", type=Path, help="a directory for the peer's inputs")
    parser.add_argument("--batch", type=int, default=16, help="captions per step")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--decoder", default=DEFAULT_DECODER)
    return parser


def main(arguments):
    print_machine_info()
    dataset = cutline.read_dataset(arguments.data)
    batch_size, step_count, device = arguments.batch, arguments.steps, arguments.device
    arguments.work.mkdir(parents=True, exist_ok=True)
    pairs = [
        (str(sample.path), caption)
        for sample in dataset.select_split("train").items
        for caption in sample.captions
    ]
    pairs_path = arguments.work / "pairs.json"
    pairs_path.write_text(json.dumps(random.Random(0).sample(pairs, batch_size * step_count)))
    checkpoints = {"encoder": arguments.encoder, "decoder": arguments.decoder}
    peer_options = checkpoints | {"device": device, "batch": batch_size}
    flags = [f"--{name}={value}" for name, value in peer_options.items()]
    peer = measure_script("peer_fine_tuning.py", pairs_path, *flags).json
    print_metrics("transformers, pairs per second", **peer)

    for caption_count in (5, 1):
        data = dataset.with_items(
            replace(sample, captions=sample.captions[:caption_count]) for sample in dataset.items
        )
        # With several captions per image, steps are short and uneven, so more of them are timed.
        timed_steps = step_count * (3 if caption_count > 1 else 1)
        image_count = round(batch_size / caption_count) * timed_steps
        for mode, unfreeze in (("frozen", 0), ("all weights", "all")):
            settings = checkpoints | {"unfreeze": unfreeze, "batch_captions": batch_size}
            throughput = caption_count * measure_training_throughput(
                data, image_count, "vit-gpt2", settings, device
            )
            print_metrics(
                f"{mode}, {caption_count} captions per image",
                pairs_per_second=throughput,
                speedup={name: throughput / peer[name] for name in peer if name.startswith(mode)},
            )


if __name__ == "__main__":
    main(build_parser().parse_args())
