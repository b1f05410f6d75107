"""A transformers model with its processor and prompt: text and images in, token ids out."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from cutline.data.images import ImageSource, load_picture
from cutline.errors import CutlineError, PictureError
from cutline.models.transformers_vlm.decoding import EncodedPrompt, TransformersDecoderState
from cutline.models.transformers_vlm.loading import (
    load_processor,
    translate_loading_errors,
)
from cutline.utils.parameter_names import format_parameter

MAX_IMAGE_SIZE = 1024
"""Some processors keep the resolution, which turns a phone's photo into 16,000 tokens."""

_TASK_PROMPTS = {
    "florence2": "<CAPTION>",
    "instructblip": "Write a short description for the image.",
    "kosmos-2": "An image of",
    "paligemma": "caption en",
}
"""The captioning prompts of architectures that need one and have no chat template."""

_REPLY_MARKER = "CUTLINEREPLY"


class TransformersCaptioner:
    """Not thread-safe. `chat_prompt` is the default `prompt` of a model with a chat template."""

    def __init__(self, directory: Path, network: Any, prompt: str | None, chat_prompt: str) -> None:
        self.network = network
        self.processor = load_processor(directory, self.network)
        self.tokenizer, config = self.processor.tokenizer, self.network.config
        self.tokenizer.padding_side = "left"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        default_prompt = chat_prompt if self.processor.chat_template else None
        prompt = prompt or _TASK_PROMPTS.get(config.model_type, default_prompt)
        # Undecodable bytes in a command-line argument arrive as lone surrogates.
        self.prompt = prompt and prompt.encode(errors="replace").decode()
        with translate_loading_errors(directory):
            self._text_inputs, self.reply_prefix, reply_suffix = self._format_prompt(self.prompt)
            try:
                inputs = self.preprocess_images([Image.new("RGB", (64, 64))])
            except ValueError as error:
                raise CutlineError(
                    f"The processor of {directory} rejects "
                    f"{format_parameter('prompt', self.prompt)}: {error}"
                ) from None
            encoded = self.encode_prompt(inputs, use_cache=False)
        if not encoded.eos_token_ids:
            raise CutlineError(f"{directory} has no eos_token_id in its generation_config.json.")
        self.no_repeat_ngram_size = encoded.no_repeat_ngram_size
        self.decoder = encoded.decoder
        """The module that generates text. It is `network` in most architectures."""
        suffix_ids = self.tokenizer.encode(reply_suffix, add_special_tokens=False)
        self.eos_token_id: int = next(
            token for token in suffix_ids + encoded.eos_token_ids if token in encoded.eos_token_ids
        )
        """The EOS token that ends a reply in the chat template, or else the first."""
        text_config = self.decoder.config.get_text_config(decoder=True)
        self.vocab_size: int = text_config.vocab_size
        self.max_positions: int | None = getattr(text_config, "max_position_embeddings", None)
        self.max_length = self.limit_length(encoded, sys.maxsize)
        """The most tokens that fit after the prompt of a small image."""
        placeholder_ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
        self._placeholder_ids = [
            token for token in placeholder_ids if token is not None and 0 <= token < self.vocab_size
        ]

    def preprocess_images(self, images: Sequence[Image.Image], prompt: str | None = None) -> Any:
        """Return the processor's batch. Raises ValueError if it rejects an image or `prompt`."""
        text_inputs = self._text_inputs if prompt is None else self._format_prompt(prompt)[0]
        options = {
            name: [value] * len(images) if name == "text" else value
            for name, value in text_inputs.items()
        }
        nested_images = [[image] for image in images] if self.processor.chat_template else images
        inputs = self.processor(images=nested_images, return_tensors="pt", **options)
        return inputs.to(self.network.device, dtype=self.network.dtype)

    def encode_prompt(self, inputs: Any, use_cache: bool) -> EncodedPrompt:
        return EncodedPrompt.from_inputs(self.network, inputs, use_cache)

    def encode_image(self, image: Image.Image) -> EncodedPrompt:
        """Encode one image for teacher forcing."""
        return self.encode_prompt(self.preprocess_images([image]), use_cache=False)

    def create_decoder_state(self, prompt: EncodedPrompt) -> TransformersDecoderState:
        return TransformersDecoderState(prompt, self.eos_token_id, self._placeholder_ids)

    def limit_length(self, prompt: EncodedPrompt, max_tokens: int) -> int:
        """Reduce `max_tokens` to the number of positions that the decoder has after `prompt`."""
        if self.max_positions is None:
            return max_tokens
        if (prompt_length := prompt.token_ids.shape[1]) >= self.max_positions:
            raise CutlineError(
                f"The image and {format_parameter('prompt')} have {prompt_length:,} tokens. The "
                f"model has {self.max_positions:,} positions."
            )
        return min(max_tokens, self.max_positions - prompt_length)

    def check_caption_length(self, prompt: EncodedPrompt, token_count: int) -> None:
        if (max_count := self.limit_length(prompt, token_count)) < token_count:
            raise CutlineError(
                f"A caption has {token_count:,} tokens, and the model has positions for "
                f"{max_count:,}. Cutline does not truncate captions: shorten it."
            )

    def decode_caption(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=True)).strip()

    def escape_special_tokens(self, text: str) -> str:
        """Break up each special token, such as `<image>`, so that it is tokenized as text."""
        added = self.tokenizer.added_tokens_decoder.values()
        for token in (token.content for token in added if token.special):
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text.encode(errors="replace").decode()

    def _format_prompt(self, prompt: str | None) -> tuple[dict[str, Any], str, str]:
        """Return the processor's text arguments, and the text before and after a reply."""
        if prompt is None:
            return {}, "", ""
        if self.network.config.model_type == "git":  # its tokenizer would end the text with EOS
            text = self.tokenizer.cls_token + prompt
            return {"text": text, "add_special_tokens": False}, "", ""
        if self.network.config.model_type == "paligemma":
            return {"text": "<image>" + prompt.removeprefix("<image>")}, "", ""
        if not self.processor.chat_template:
            return {"text": prompt, "padding": True}, "", ""
        request = {
            "role": "user",
            "content": [{"type": "image"}, {"type": "text", "text": prompt}],
        }
        reply = {"role": "assistant", "content": [{"type": "text", "text": _REPLY_MARKER}]}
        text = self.processor.apply_chat_template([request], add_generation_prompt=True)
        chat = self.processor.apply_chat_template([request, reply])
        before, _, after = chat.rpartition(_REPLY_MARKER)
        options = {"text": text, "padding": True}
        if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
            options["add_special_tokens"] = False
        return options, " " if before == f"{text} " else "", after


def create_rejection_error(name: str, error: ValueError) -> PictureError:
    return PictureError(name, f"the model's processor rejects it ({error})")


def load_reduced_image(image: ImageSource) -> Image.Image:
    reduced = load_picture(image, at_least=MAX_IMAGE_SIZE)
    reduced.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    return reduced
