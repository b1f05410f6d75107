"""The `Model` that drafts captions with the user's own OpenAI-compatible server."""

import base64
import functools
import math
import re
import statistics
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from cutline.data.images import ImageSource, encode_jpeg_thumbnail, format_image_name
from cutline.errors import CutlineError, PictureError
from cutline.inference.caption_search import select_captions
from cutline.inference.endpoint.client import (
    MAX_RETRIES,
    Completion,
    EndpointClient,
    RejectedRequestError,
)
from cutline.inference.endpoint.style_examples import StyleExamples
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption, CaptionInput, Model, split_input
from cutline.inference.pretrained_model import DEFAULT_PROMPT
from cutline.inference.prompt_template import PromptTemplate
from cutline.models.model_directory import CONFIG_FILE
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_value
from cutline.utils.parallel import catch_image_errors, parallel_map
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

MAX_CONCURRENCY = 256
DEFAULT_MAX_TOKENS = 512
MAX_IMAGE_SIZE = 1024

_JPEG_QUALITY = 90
_RETRY_TEMPERATURE = 0.8
_MAX_EXTRA_REQUESTS = 3
_PROMPT_WITH_EXAMPLES = "Write a caption for this image."
_EXAMPLES_INSTRUCTION = (
    "These are the captions of similar images in the same collection. Use their language, style "
    "and length, but state only what is true of this image."
)
_FORMAT_INSTRUCTION = "Reply with the caption only."
# A chat template may supply the opening tag, and the length limit may cut off the closing one.
_REASONING = re.compile(r"\A(?:.*</think>|\s*<think>.*)", re.DOTALL)
_QUOTED = re.compile(r'"([^"]*)"|“([^“”]*)”')


class EndpointModel(Model):
    """Sends a chat completion request for each image."""

    def __init__(
        self,
        endpoint: str,
        model_name: str | None,
        prompt: str | None,
        max_tokens: int | None,
        concurrency: int,
    ) -> None:
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise CutlineError(
                f"{format_parameter('concurrency')} must be from 1 to {MAX_CONCURRENCY}, "
                f"not {concurrency}."
            )
        if max_tokens is not None and max_tokens < 1:
            raise CutlineError(
                f"{format_parameter('max_tokens')} must be 1 or more, not {max_tokens}."
            )
        if model_name and Path(model_name, CONFIG_FILE).is_file():
            raise CutlineError(
                f"With {format_parameter('endpoint')}, {format_parameter('model')} names a model "
                f"of the server, and {model_name} is a Cutline model. For captions in its style, "
                f"pass its training data as {format_parameter('examples')}."
            )
        self._client, self._concurrency = EndpointClient(endpoint, concurrency), concurrency
        self._model_name = model_name or self._client.find_default_model()
        self._template = PromptTemplate(prompt or "")
        self._max_tokens = max_tokens or DEFAULT_MAX_TOKENS
        self.examples: StyleExamples | None = None
        self._warn_once = functools.cache(logger.warning)
        logger.info("The images will be sent to %s.", self._client.url)
        # The URL is left out, so that a job resumes after its server has moved.
        fingerprint = hash_value(["endpoint", self._model_name, prompt, self._max_tokens])
        super().__init__(
            DeviceConfig("cpu", "float"),
            fingerprint,
            GenerationConfig(beams=1),
            _prompt_columns=self._template.columns,
        )

    def create_generation_config(self, **overrides: Any) -> GenerationConfig:
        config = super().create_generation_config(**overrides)
        if config.beams > 1:
            raise CutlineError(
                f"{format_parameter('beams', config.beams)} does not apply to "
                f"{format_parameter('endpoint')}: the API has no beam search."
            )
        return config

    def stream_captions(
        self,
        images: Iterable[CaptionInput[ImageSource]],
        image_count: int,
        config: GenerationConfig,
    ) -> Iterator[Caption | PictureError]:
        cancelled = threading.Event()
        caption_image = functools.partial(self._caption_image, config=config, cancelled=cancelled)
        return parallel_map(
            catch_image_errors(caption_image), images, self._concurrency, cancelled.set
        )

    def caption_batch(
        self,
        images: Sequence[CaptionInput[ImageSource]],
        config: GenerationConfig,
        thread_count: int,
    ) -> list[Caption | PictureError]:
        return list(self.stream_captions(images, len(images), config))

    def _caption_image(
        self, value: CaptionInput[ImageSource], config: GenerationConfig, cancelled: threading.Event
    ) -> Caption:
        image, columns = split_input(value)
        examples = self.examples.select_captions(image) if self.examples else []
        prompt = format_prompt(self._template.fill(columns), examples, config)
        try:
            return self._collect_captions(image, prompt, config, cancelled)
        except RejectedRequestError as error:
            # If a blank image fails too, the cause is the server or a setting, and the job stops.
            blank_image = Image.new("RGB", (224, 224), "gray")
            prompt = format_prompt(self._template.fill({}), [], config)
            self._request_captions(blank_image, prompt, config, 1, cancelled, max_retries=1)
            raise PictureError(format_image_name(image), str(error).removesuffix(".")) from None

    def _collect_captions(
        self, image: ImageSource, prompt: str, config: GenerationConfig, cancelled: threading.Event
    ) -> Caption:
        """The API cannot constrain a search, so further replies are sampled until enough pass."""
        replies = self._request_captions(image, prompt, config, 1, cancelled)
        best, temperature = (
            select_captions(replies, config),
            config.temperature or _RETRY_TEMPERATURE,
        )
        # A server that ignores `n` needs a request for each caption.
        for attempt in range(1, config.caption_count + _MAX_EXTRA_REQUESTS):
            is_limited = config.has_length_limit
            accepted = [
                text
                for text in (best, *best.alternatives)
                if text and not (is_limited and text.truncated)
            ]
            if not (missing_count := config.caption_count - len(accepted)):
                break
            sampling = replace(config, temperature=temperature, seed=config.seed + attempt)
            replies += self._request_captions(image, prompt, sampling, missing_count, cancelled)
            best = select_captions(replies, config)
        return best

    def _request_captions(
        self,
        image: ImageSource,
        prompt: str,
        config: GenerationConfig,
        count: int,
        cancelled: threading.Event,
        max_retries: int = MAX_RETRIES,
    ) -> list[Caption]:
        jpeg = encode_jpeg_thumbnail(image, MAX_IMAGE_SIZE, _JPEG_QUALITY)
        image_url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": image_url}},
            {"type": "text", "text": prompt},
        ]
        body: dict[str, Any] = {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": self._max_tokens,
            "temperature": config.temperature,
            "seed": config.seed,
            "logprobs": True,
        }
        if self._model_name:
            body["model"] = self._model_name
        if config.temperature:
            body["top_k"] = config.top_k
        if count > 1:
            body["n"] = count
        completions = self._client.create_completions(body, cancelled, max_retries)
        return list(map(self._parse_completion, completions))

    def _parse_completion(self, completion: Completion) -> Caption:
        is_truncated = completion.finish_reason == "length"
        if not (text := clean_reply(completion.content or "")):
            advice = f" A reasoning model needs a higher {format_parameter('max_tokens')}."
            raise RejectedRequestError(
                f"{self._client.url} returned an empty caption, with finish_reason "
                f"{completion.finish_reason!r}.{advice if is_truncated else ''}"
            )
        scores = [token.logprob for token in completion.tokens or () if token.logprob is not None]
        if not scores:
            self._warn_once("The server returns no log-probabilities, so each confidence is 0.")
        confidence = math.exp(min(0, statistics.fmean(scores))) if scores else 0.0
        return Caption(text, confidence, is_truncated)


def format_prompt(instruction: str, examples: Sequence[str], config: GenerationConfig) -> str:
    paragraphs = [instruction or (_PROMPT_WITH_EXAMPLES if examples else DEFAULT_PROMPT)]
    if examples:
        paragraphs.append("\n- ".join([_EXAMPLES_INSTRUCTION, *examples]))
    if config.banned_words:
        paragraphs.append(f"Do not use these words: {', '.join(config.banned_words)}.")
    for limit, unit in ((config.max_words, "words"), (config.max_characters, "characters")):
        if limit:
            paragraphs.append(f"Write at most {limit} {unit}.")
    if examples or not instruction:
        paragraphs.append(_FORMAT_INSTRUCTION)
    # Undecodable bytes in a command-line argument arrive as lone surrogates.
    return "\n\n".join(paragraphs).encode(errors="replace").decode()


def clean_reply(reply: str) -> str:
    """Remove a reasoning block, line breaks, and quotation marks around the whole reply."""
    text = " ".join(_REASONING.sub("", reply).split())
    return match[match.lastindex or 0].strip() if (match := _QUOTED.fullmatch(text)) else text
