"""Any transformers image-text-to-text model in training, with LoRA on its text decoder."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.transformers_model import BATCH_SIZE, create_constraints
from cutline.models.transformers_vlm.captioner import TransformersCaptioner, load_reduced_image
from cutline.models.transformers_vlm.decoding import EncodedPrompt, TransformersDecoderState
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.adapter.lora import LoraModule
from cutline.training.collator import TokenBatch

MAX_PROMPT_CACHE_BYTES = 2e9
MAX_ACTIVATION_BYTES = 2e9
"""Above this estimate for a batch, each row is computed again in the backward pass."""

_ACTIVATION_BYTES_PER_CHANNEL = 8  # a linear layer's input and output, and about as much between
_VISION_MODULE = re.compile(r"vision|visual|image")


@dataclass(frozen=True)
class ImagePaths:
    """An encoding that is deferred, because decoding and teacher forcing need different ones."""

    paths: Sequence[str]

    def select(self, indices: Tensor) -> "ImagePaths":
        return ImagePaths([self.paths[index] for index in indices.tolist()])


def find_lora_targets(captioner: TransformersCaptioner) -> list[str]:
    """Name the text decoder's linear layers. All before it is frozen, so it can be cached."""
    # In an encoder-decoder such as Florence-2, the first call returns both halves.
    decoder = captioner.decoder.get_decoder()
    decoder = decoder.get_decoder() if hasattr(decoder, "get_decoder") else decoder
    layers = set(decoder.modules()) - {captioner.decoder.get_output_embeddings()}
    return [
        name
        for name, module in captioner.network.named_modules()
        if isinstance(module, nn.Linear) and module in layers and not _VISION_MODULE.search(name)
    ]


class TransformersModule(LoraModule):
    """A row of its inputs is an image's path."""

    def __init__(self, captioner: TransformersCaptioner, tokenizer: CaptionTokenizer) -> None:
        super().__init__(tokenizer, create_constraints(captioner, 0))
        self.network, self._captioner = captioner.network, captioner
        self._prompts: dict[str, EncodedPrompt] = {}
        self._prompt_bytes = 0

    @property
    def lora_model(self) -> nn.Module:
        return self.network  # type: ignore[no-any-return]

    @property
    def inference_batch_size(self) -> int:
        return BATCH_SIZE

    def train(self, mode: bool = True) -> Self:
        """Only LoRA's dropout is enabled, so that a cached prompt equals a new one."""
        for name, module in self.named_modules():
            module.training = mode and (module is self or ".lora_dropout" in name)
        return self

    def encode_images(self, inputs: CaptionerInputs) -> ImagePaths:
        return ImagePaths([row.item() for row in inputs.features.rows])

    def compute_logits(self, encoded: ImagePaths, tokens: TokenBatch) -> Tensor:
        """Run each row alone: architectures have no common way to batch encoded images."""
        prompts = list(map(self._get_prompt, encoded.paths))
        token_count = tokens.token_ids.numel() + sum(p.token_ids.numel() for p in prompts)
        use_checkpointing = token_count * self._token_activation_bytes > MAX_ACTIVATION_BYTES
        rows, lengths = [], tokens.positions.amax(1).tolist()
        for prompt, token_ids, length in zip(prompts, tokens.token_ids, lengths, strict=True):
            self._captioner.check_caption_length(prompt, length)
            compute = prompt.compute_caption_logits
            if use_checkpointing and torch.is_grad_enabled():
                compute = functools.partial(checkpoint, compute, use_reentrant=False)
            logits = compute(token_ids[None, 1 : 1 + length])[0]  # the prompt replaces BOS
            rows.append(functional.pad(logits, (0, 0, 0, len(token_ids) - len(logits))))
        return torch.stack(rows)

    def create_decoder_state(self, encoded: ImagePaths) -> TransformersDecoderState:
        captioner = self.eval()._captioner
        inputs = captioner.preprocess_images(list(map(load_reduced_image, encoded.paths)))
        return captioner.create_decoder_state(captioner.encode_prompt(inputs, use_cache=True))

    @functools.cached_property
    def _token_activation_bytes(self) -> int:
        channel_count = sum(map(max, (weight.shape for weight in self.state_dict().values())))
        return int(_ACTIVATION_BYTES_PER_CHANNEL * channel_count)

    def _get_prompt(self, path: str) -> EncodedPrompt:
        """Each epoch reads every image once, so a full cache gains nothing from eviction."""
        if (prompt := self._prompts.get(path)) is None:
            prompt = self._captioner.encode_image(load_reduced_image(path))
            if self._prompt_bytes + prompt.count_bytes() <= MAX_PROMPT_CACHE_BYTES:
                self._prompts[path] = prompt
                self._prompt_bytes += prompt.count_bytes()
        return prompt
