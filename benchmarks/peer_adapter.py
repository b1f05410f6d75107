"""LoRA training and captioning of SmolVLM in transformers and PEFT. Prints one JSON object.

Each image is one tile and goes through the vision tower once. Training uses fused AdamW, bfloat16
where that is fast and per-batch padding, and computes logits only for the captions.
"""

import argparse
import itertools
import json
import random
import time
from pathlib import Path

from peer_captioner import list_cpu_dtypes
from PIL import Image

BATCH_SIZE, BEAM_COUNT, MAX_NEW_TOKENS = 8, 3, 40
TARGETS = r".*text_model.*_proj"


def load_model(name):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(
        name, do_image_splitting=False, size={"longest_edge": 512}
    )
    dtype = list(list_cpu_dtypes().values())[-1]
    return processor, transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)


def preprocess_images(processor, paths, prompt):
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    images = [[Image.open(path).convert("RGB")] for path in paths]
    return processor(text=[text] * len(images), images=images, return_tensors="pt")


def train_adapter(arguments, pairs):
    import peft
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    (processor, model), examples = load_model(arguments.model), []
    with torch.no_grad():
        for path, caption in pairs:
            inputs = preprocess_images(processor, [path], arguments.prompt)
            features = model.get_image_features(inputs.pixel_values.to(model.dtype)).pooler_output
            token_ids = processor.tokenizer.encode(f" {caption}<end_of_utterance>")
            examples.append((features, torch.tensor(token_ids)))
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS)
    model = peft.get_peft_model(model, config).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 5e-4, fused=True)
    step_count = arguments.epochs * -(-len(examples) // BATCH_SIZE)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, step_count // 10, step_count)
    for epoch in range(arguments.epochs):
        random.Random(epoch).shuffle(examples)
        for batch in itertools.batched(examples, BATCH_SIZE):
            labels = pad_sequence([ids for _, ids in batch], batch_first=True, padding_value=-100)
            prompt_ids = inputs.input_ids.expand(len(batch), -1)
            features = [tokens for image_features, _ in batch for tokens in image_features]
            logits = model(
                input_ids=torch.cat([prompt_ids, labels[:, :-1].clamp(min=0)], 1),
                mm_encoder_outputs={"image": BaseModelOutputWithPooling(pooler_output=features)},
                logits_to_keep=labels.shape[1],
                use_cache=False,
            ).logits
            torch.nn.functional.cross_entropy(logits.float().mT, labels).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.save_pretrained(arguments.adapter)
    return {}


def caption_images(arguments, pairs):
    """The adapter is merged, which is PEFT's fastest mode. The first image is a warm-up."""
    import peft
    import torch

    torch.set_grad_enabled(False)
    processor, model = load_model(arguments.model)
    model = peft.PeftModel.from_pretrained(model, arguments.adapter)
    model, paths, captions = model.merge_and_unload(), [path for path, _ in pairs], []
    for batch in (paths[:1], *itertools.batched(paths, BATCH_SIZE)):
        inputs = preprocess_images(processor, batch, arguments.prompt).to(model.dtype)
        output = model.generate(**inputs, num_beams=BEAM_COUNT, max_new_tokens=MAX_NEW_TOKENS)
        if not captions:
            start_time = time.perf_counter()
        captions += processor.batch_decode(
            output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )
    seconds = (time.perf_counter() - start_time) / len(paths)
    return {"seconds_per_image": seconds, "captions": [text.strip() for text in captions[1:]]}


TASKS = {"train": train_adapter, "caption": caption_images}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("pairs", type=Path, help="a JSON list of [image path, caption]")
    parser.add_argument("adapter", help="the PEFT directory to write or to read")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--prompt", default="Write a one-sentence caption for this image.")
    parser.add_argument("--epochs", type=int, default=2)
    return parser


if __name__ == "__main__":
    arguments = build_parser().parse_args()
    print(json.dumps(TASKS[arguments.task](arguments, json.loads(arguments.pairs.read_bytes()))))
