"""Stepwise decoding and teacher forcing for any transformers model that can `generate`.

Architectures differ in how they combine an image with a prompt, and `generate` is the interface
that they share. Its `custom_generate` hook receives the text decoder and its prepared inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache


@dataclass(frozen=True)
class EncodedPrompt:
    """A batch of images and prompts, after the vision encoder and before the text decoder."""

    decoder: Any
    """The module that generates: the whole model, or a part such as BLIP's text decoder."""
    token_ids: Tensor
    """The decoder's input, [rows, length]."""
    model_kwargs: dict[str, Any]
    eos_token_ids: list[int]
    no_repeat_ngram_size: int | None
    """The value in the checkpoint's generation config."""

    @classmethod
    def from_inputs(cls, network: Any, inputs: Mapping[str, Any], use_cache: bool) -> Self:
        """Run `generate` on a processor's `inputs`, up to its decoding loop."""
        prompts = []

        def capture_prompt(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Tensor:
            eos_token_ids = generation_config.eos_token_id
            eos_token_ids = [] if eos_token_ids is None else np.ravel(eos_token_ids).tolist()
            if not use_cache:  # transformers enables it for a prompt of embeddings, as BLIP-2's
                model_kwargs = {
                    name: value
                    for name, value in model_kwargs.items()
                    if not isinstance(value, Cache)
                } | {"use_cache": False}
            ngram_size = generation_config.no_repeat_ngram_size
            prompt = cls(model, input_ids, model_kwargs, eos_token_ids, ngram_size)
            if (bos_token_id := generation_config.forced_bos_token_id) is not None:
                prompt = prompt.append_tokens(torch.full_like(input_ids[:, :1], bos_token_id))
            prompts.append(prompt)
            return input_ids

        network.generate(
            **inputs,
            custom_generate=capture_prompt,
            use_cache=use_cache,
            cache_implementation=None,
            num_beams=1,
            num_return_sequences=1,
            max_length=None,
            max_new_tokens=1,
        )
        return prompts[0]

    def append_tokens(self, token_ids: Tensor) -> Self:
        """Append `token_ids` [rows, count], and extend the masks and positions to match."""
        model_kwargs = dict(self.model_kwargs)
        for _ in range(token_ids.shape[1]):  # one at a time, or the last token types are copied
            model_kwargs = self.decoder._update_model_kwargs_for_generation(
                {}, model_kwargs, self.decoder.config.is_encoder_decoder
            )
        embeddings = model_kwargs.get("inputs_embeds")
        if embeddings is not None and not self.decoder.config.is_encoder_decoder:
            appended = self.decoder.get_input_embeddings()(token_ids)
            model_kwargs["inputs_embeds"] = torch.cat([embeddings, appended], dim=1)
        token_ids = torch.cat([self.token_ids, token_ids], dim=1)
        return replace(self, token_ids=token_ids, model_kwargs=model_kwargs)

    def compute_caption_logits(self, caption_ids: Tensor) -> Tensor:
        """Map [rows, length] to [rows, length + 1, vocab_size] logits, with no cache in use."""
        prompt, count = self.append_tokens(caption_ids), caption_ids.shape[1] + 1
        if "logits_to_keep" in prompt.model_kwargs:
            prompt.model_kwargs["logits_to_keep"] = count
        return prompt.run_decoder(is_prefill=True)[:, -count:]

    def count_bytes(self) -> int:
        return _count_tensor_bytes([self.token_ids, self.model_kwargs])

    def run_decoder(self, is_prefill: bool) -> Tensor:
        """Return the logits of the whole sequence, or of its last token if the rest is cached."""
        inputs = self.decoder.prepare_inputs_for_generation(
            self.token_ids,
            next_sequence_length=None if is_prefill else 1,
            is_first_iteration=is_prefill,
            **self.model_kwargs,
        )
        outputs = self.decoder(**inputs, return_dict=True)
        if self.model_kwargs["use_cache"]:  # some architectures create their own cache
            self.model_kwargs.update(item for item in outputs.items() if isinstance(item[1], Cache))
        logits: Tensor = outputs.logits
        return logits.float()

    def select_rows(self, rows: Tensor) -> Self:
        """Keep and repeat `rows` after the prefill. The cache is reordered in place."""

        def select(name: str, value: Any) -> Any:
            if isinstance(value, Cache):
                value.reorder_cache(rows)  # type: ignore[arg-type]
            elif name == "encoder_outputs":
                return type(value)(**{key: select(key, part) for key, part in value.items()})
            elif isinstance(value, Tensor) and name == "position_ids" and value.ndim == 3:
                return value[:, rows]  # multimodal rotary positions, [axes, rows, length]
            elif isinstance(value, Tensor) and value.shape[:1] == self.token_ids.shape[:1]:
                return value[rows]
            return value

        model_kwargs = {name: select(name, value) for name, value in self.model_kwargs.items()}
        return replace(self, token_ids=self.token_ids[rows], model_kwargs=model_kwargs)


class TransformersDecoderState:
    """A `DecoderState`. The prompt is prefilled once for each image, whatever the beam size."""

    def __init__(
        self, prompt: EncodedPrompt, eos_token_id: int, banned_token_ids: Sequence[int]
    ) -> None:
        self._prompt, self._eos_token_id = prompt, eos_token_id
        self._other_eos_token_ids = sorted(set(prompt.eos_token_ids) - {eos_token_id})
        self._banned_token_ids = [*banned_token_ids, *self._other_eos_token_ids]
        self._is_prefill, self._beam_count = True, 1

    @torch.no_grad()
    def compute_top_k(
        self, token_ids: NDArray[np.int64], k: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The first call ignores `token_ids`, because the prompt already ends in its BOS token."""
        if not self._is_prefill:
            device = self._prompt.token_ids.device
            next_ids = torch.tensor(token_ids.reshape(-1, 1), device=device)
            self._prompt = self._prompt.append_tokens(next_ids)
        scores = self._prompt.run_decoder(self._is_prefill)[:, -1].log_softmax(-1)
        self._is_prefill, self._beam_count = False, token_ids.shape[1]
        # A model may have several EOS tokens, and the search knows one.
        eos_scores = scores[:, [self._eos_token_id, *self._other_eos_token_ids]]
        scores[:, self._eos_token_id] = eos_scores.amax(-1)
        scores[:, self._banned_token_ids] = -torch.inf
        top = scores.view(*token_ids.shape, -1).topk(k)
        return top.values.cpu().numpy(), top.indices.cpu().numpy()

    def reorder_cache(
        self, image_indices: NDArray[np.int64], beam_indices: NDArray[np.int64]
    ) -> None:
        rows = (image_indices[:, None] * self._beam_count + beam_indices).ravel()
        if not np.array_equal(rows, np.arange(len(self._prompt.token_ids))):
            device = self._prompt.token_ids.device
            self._prompt = self._prompt.select_rows(torch.tensor(rows, device=device))


def _count_tensor_bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_count_tensor_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
