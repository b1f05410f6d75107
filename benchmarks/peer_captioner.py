"""Time captioning with ViT-B/16 + GPT-2 in transformers or optimum. Prints one JSON object.

It does not import Cutline, because optimum needs an environment with an older transformers.
The cross-attention weights are untrained, which does not affect the speed. Every caption is forced
to `NEW_TOKEN_COUNT` tokens.
"""

import argparse
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
from harness import measure_seconds
from PIL import Image

DEFAULT_ENCODER, DEFAULT_DECODER = "google/vit-base-patch16-224", "openai-community/gpt2"
NEW_TOKEN_COUNT, EOS_TOKEN_ID = 14, 50256


def build_model(encoder=DEFAULT_ENCODER, decoder=DEFAULT_DECODER):
    from transformers import GPT2LMHeadModel, VisionEncoderDecoderModel, ViTModel

    model = VisionEncoderDecoderModel(
        encoder=ViTModel.from_pretrained(encoder),
        decoder=GPT2LMHeadModel.from_pretrained(decoder, add_cross_attention=True),
    )
    for config in (model.config, model.generation_config):
        config.decoder_start_token_id = config.pad_token_id = EOS_TOKEN_ID
    return model


def load_pixel_values(paths):
    """Return a [batch, 3, 224, 224] tensor with values from -1 to 1."""
    import torch

    images = [
        Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        for path in paths
    ]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def measure_median_seconds(function, batches):
    """The first batch is a warm-up, and is not counted."""
    return statistics.median([measure_seconds(function, batch) for batch in batches][1:])


def list_cpu_dtypes():
    import torch

    has_native_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if has_native_bfloat16 else {})


def time_captioning(model, paths, dtype=None):
    """Return the seconds per image for each batch size."""
    import torch

    @torch.inference_mode()
    def generate_captions(batch):
        model.generate(
            pixel_values=load_pixel_values(batch).to(dtype or torch.float32),
            num_beams=3,
            min_new_tokens=NEW_TOKEN_COUNT,
            max_new_tokens=NEW_TOKEN_COUNT,
        )

    seconds = {}
    for batch_size, batch_count in ((1, 8), (8, 3), (16, 3)):
        batches = [paths[index * batch_size :][:batch_size] for index in range(batch_count)]
        seconds[batch_size] = measure_median_seconds(generate_captions, batches) / batch_size
    return seconds


def benchmark_transformers(paths, _export_directory):
    model = build_model().eval()
    return {
        f"transformers {name}": time_captioning(model.to(dtype), paths, dtype)
        for name, dtype in list_cpu_dtypes().items()
    }


def benchmark_optimum(paths, export_directory):
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from optimum.exporters.onnx import main_export
    from optimum.onnxruntime import ORTModelForVision2Seq

    checkpoint, fp32_export, int8_export = (
        export_directory / name for name in ("torch", "fp32", "int8")
    )
    if not int8_export.exists():
        build_model().save_pretrained(checkpoint)
        main_export(
            str(checkpoint),
            fp32_export,
            task="image-to-text-with-past",
            no_post_process=True,
            do_validation=False,
        )
        shutil.copytree(fp32_export, int8_export, ignore=shutil.ignore_patterns("*.onnx*"))
        for graph in fp32_export.glob("*.onnx"):
            quantize_dynamic(
                graph,
                int8_export / graph.name,
                op_types_to_quantize=["MatMul", "Gemm"],
                weight_type=QuantType.QInt8,
            )
    return {
        f"optimum {export.name}": time_captioning(
            ORTModelForVision2Seq.from_pretrained(export), paths
        )
        for export in (fp32_export, int8_export)
    }


LIBRARIES = {"transformers": benchmark_transformers, "optimum": benchmark_optimum}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("pairs", type=Path, help="a JSON list of [image path, caption]")
    parser.add_argument("work", type=Path, help="a directory for exported models")
    return parser


def main(arguments):
    paths = [path for path, _ in json.loads(arguments.pairs.read_bytes())]
    print(json.dumps(LIBRARIES[arguments.library](paths, arguments.work)))


if __name__ == "__main__":
    main(build_parser().parse_args())
