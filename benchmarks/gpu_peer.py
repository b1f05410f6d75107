"""The peer of `gpu.py`: transformers in bfloat16, fed by a DataLoader on all cores.

It skips transformers' slower image processor: workers decode and resize with Pillow, and the
device normalizes. Batches are pinned, and attention is fused.
"""

import itertools
import os
import random

import numpy as np
import torch
import transformers
from gpu_inputs import END_TOKEN, IMAGE_TOKEN, NEW_TOKEN_COUNT, PROMPT
from PIL import Image
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

_LOADER_BATCH_SIZE = 16  # small, so that the first large batch is ready early
_TOWER_BATCH_SIZE, _TRAINING_BATCH_SIZE = 64, 8


class PhotoDataset(torch.utils.data.Dataset):
    def __init__(self, paths, size):
        self.paths, self.size = paths, (size, size)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            image.draft("RGB", self.size)
            return np.array(image.convert("RGB").resize(self.size, Image.Resampling.BILINEAR))


class PeerCaptioner:
    def __init__(self, directory, paths, device):
        self.device, self.dtype = device, torch.float32 if device == "cpu" else torch.bfloat16
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            directory, dtype=self.dtype
        ).to(device)
        self.tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        config, self.prompt_ids = self.model.config, None
        vision = config.encoder if config.is_encoder_decoder else config.vision_config
        if not config.is_encoder_decoder:
            image = IMAGE_TOKEN * (vision.image_size // vision.patch_size // 4) ** 2
            image = f"<fake_token_around_image><global-img>{image}<fake_token_around_image>"
            text = f"<|im_start|>User:{image}{PROMPT}{END_TOKEN}\nAssistant:"
            self.prompt_ids = torch.tensor([self.tokenizer.encode(text).ids], device=device)
        self.dataset = PhotoDataset(paths, vision.image_size)
        worker_count = 0 if device == "cpu" else os.cpu_count()
        self.loader = torch.utils.data.DataLoader(
            self.dataset,
            _LOADER_BATCH_SIZE,
            num_workers=worker_count,
            pin_memory=device.startswith("cuda"),
            persistent_workers=bool(worker_count),
            prefetch_factor=4 if worker_count else None,
        )

    def caption_one(self, index, beams):
        pixels = torch.from_numpy(self.dataset[index])[None]
        return self._generate_captions(self._normalize([pixels]), beams)

    def caption_all(self, batch_size, beams):
        return [
            caption
            for pixel_values in self._iterate_batches(batch_size)
            for caption in self._generate_captions(pixel_values, beams)
        ]

    def train_adapter(self, captions, epochs, output_directory):
        """Train a LoRA of rank 16. Each image goes through the vision tower once."""
        import peft

        core, lm_head = self.model.model, self.model.lm_head
        with torch.no_grad():
            features = torch.cat(
                [
                    core.connector(core.vision_model(pixel_values=batch).last_hidden_state)
                    for batch in self._iterate_batches(_TOWER_BATCH_SIZE)
                ]
            )
        encodings = self.tokenizer.encode_batch([f" {text}{END_TOKEN}" for text in captions])
        examples = list(zip(features, (torch.tensor(row.ids) for row in encodings), strict=True))
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
        model = peft.get_peft_model(self.model, config).train()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, 5e-4, fused=True)
        start = self.prompt_ids[0].tolist().index(self.model.config.image_token_id)
        for epoch in range(epochs):
            random.Random(epoch).shuffle(examples)
            for batch in itertools.batched(examples, _TRAINING_BATCH_SIZE):
                image_tokens, rows = zip(*batch, strict=True)
                labels = pad_sequence(rows, True, -100).to(self.device, non_blocking=True)
                prompt_ids = self.prompt_ids.expand(len(batch), -1)
                embeddings = core.text_model.embed_tokens(
                    torch.cat([prompt_ids, labels[:, :-1].clamp(min=0)], 1)
                )
                embeddings[:, start : start + features.shape[1]] = torch.stack(image_tokens)
                states = core.text_model(inputs_embeds=embeddings, use_cache=False)[0]
                logits = lm_head(states[:, -labels.shape[1] :]).float().flatten(0, 1)
                torch.nn.functional.cross_entropy(logits, labels.flatten()).backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                optimizer.zero_grad()
        model.save_pretrained(output_directory)

    def _iterate_batches(self, batch_size):
        return map(
            self._normalize, itertools.batched(self.loader, batch_size // _LOADER_BATCH_SIZE)
        )

    def _normalize(self, batches):
        pixels = torch.cat([batch.to(self.device, non_blocking=True) for batch in batches])
        return (pixels.permute(0, 3, 1, 2) / 127.5 - 1).to(self.dtype)

    @torch.inference_mode()
    def _generate_captions(self, pixel_values, beams):
        inputs = {"pixel_values": pixel_values}
        if self.prompt_ids is not None:
            input_ids = self.prompt_ids.repeat(len(pixel_values), 1)
            inputs = {"input_ids": input_ids, "pixel_values": pixel_values[:, None]}
            inputs["attention_mask"] = torch.ones_like(input_ids)
        output = self.model.generate(**inputs, num_beams=beams, max_new_tokens=NEW_TOKEN_COUNT)
        return self.tokenizer.decode_batch(output[:, -NEW_TOKEN_COUNT:].tolist())
