"""Time fine-tuning of ViT + GPT-2 in transformers. Prints image-caption pairs per second as JSON.

It uses fused attention, fused AdamW, bfloat16 where that is fast, and per-batch padding, and the
images are preloaded on the device.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

from peer_captioner import (
    DEFAULT_DECODER,
    DEFAULT_ENCODER,
    build_model,
    list_cpu_dtypes,
    load_pixel_values,
)

MODES = ("all weights", "frozen", "frozen, features cached")


def measure_throughput(model, batches, mode, dtype):
    """Return pairs per second. The first quarter of `batches` is a warm-up, and is not counted."""
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    model.train().encoder.requires_grad_(mode == "all weights")
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, start_times = torch.optim.AdamW(trainable, 1e-4, fused=True), []
    with torch.no_grad():  # the features' values do not affect the speed
        features = model.encoder(batches[0][0][:1]).last_hidden_state
    for pixel_values, labels in batches:
        start_times.append(time.perf_counter())
        cached = BaseModelOutput(features.repeat(len(labels), 1, 1)) if "cached" in mode else None
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            loss = model(pixel_values, encoder_outputs=cached, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss.item()  # synchronizes a GPU
    warmup_count = max(1, len(batches) // 4)
    seconds = time.perf_counter() - start_times[warmup_count]
    return sum(len(labels) for _, labels in batches[warmup_count:]) / seconds


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a JSON list of [image path, caption]")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--decoder", default=DEFAULT_DECODER)
    return parser


def main(arguments):
    import torch
    from transformers import AutoTokenizer

    device, batches = arguments.device, []
    tokenizer = AutoTokenizer.from_pretrained(arguments.decoder, pad_token="<|endoftext|>")
    for pairs in itertools.batched(json.loads(arguments.pairs.read_bytes()), arguments.batch):
        texts = [caption + tokenizer.eos_token for _, caption in pairs]
        encoded = tokenizer(texts, padding=True, return_tensors="pt")
        labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
        pixel_values = load_pixel_values(path for path, _ in pairs)
        batches.append((pixel_values.to(device), labels.to(device)))
    model = build_model(arguments.encoder, arguments.decoder).to(device)
    dtypes = list_cpu_dtypes().values() if device == "cpu" else [torch.bfloat16]
    throughputs = {
        mode: max(measure_throughput(model, batches, mode, dtype) for dtype in dtypes)
        for mode in arguments.modes
    }
    print(json.dumps(throughputs))


if __name__ == "__main__":
    main(build_parser().parse_args())
