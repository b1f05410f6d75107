"""The decoder backend that runs the prefill and step graphs on ONNX Runtime."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cutline.inference.generation import LogProbabilities, TokenIds
from cutline.models.decoder_state import DecoderCache, DecoderContext, DecoderInputs, map_arrays
from cutline.models.model_directory import PREFILL_GRAPH, STEP_GRAPH
from cutline.onnx_graphs import signatures
from cutline.onnx_graphs.sessions import SessionFactory, SessionPool


class OnnxDecoderState:
    """A `DecoderState` of NumPy arrays, advanced by the step graph's `session`."""

    def __init__(self, session: Any, context: DecoderContext[NDArray[Any]]) -> None:
        self._session, self._context = session, context
        self._cache = DecoderCache.create_empty(context, lambda shape: np.zeros(shape, np.float32))

    def compute_top_k(self, token_ids: TokenIds, k: int) -> tuple[LogProbabilities, TokenIds]:
        position = np.array([self._cache.key_values.shape[-2]], np.int64)
        inputs = signatures.flatten_step_inputs(token_ids, position, self._context, self._cache)
        inputs[signatures.TOP_K_INPUT] = np.array([k], np.int64)
        log_probabilities, top_ids, *cache_outputs = self._session.run(None, inputs)
        self._cache = DecoderCache(*cache_outputs)
        return log_probabilities, top_ids

    def reorder_cache(self, image_indices: TokenIds, beam_indices: TokenIds) -> None:
        key_values, matches = self._cache.key_values, self._cache.ocr_matches
        num_layers, _, image_count, num_heads, beam_count, length, head_size = key_values.shape
        if len(image_indices) < image_count:
            self._context = map_arrays(lambda rows: rows[image_indices], self._context)
        elif beam_count == beam_indices.shape[1] == 1:
            return
        head_indices = image_indices[:, None, None] * num_heads + np.arange(num_heads)[:, None]
        rows = key_values.reshape(num_layers, 2, -1, length, head_size)
        # Unlike indexing, `take` returns a contiguous array, which the session need not copy.
        self._cache = DecoderCache(
            rows.take(head_indices * beam_count + beam_indices[:, None], axis=2),
            None if matches is None else matches[image_indices[:, None], beam_indices],
        )


@dataclass(frozen=True)
class OnnxDecoder:
    """A `DecoderBackend`. Prefill runs on one image at a time, and each step on the batch."""

    prefill_sessions: SessionPool
    step_sessions: SessionPool

    @classmethod
    def open(cls, directory: Path, session_factory: SessionFactory = SessionPool) -> Self:
        return cls(*(session_factory(directory / name) for name in (PREFILL_GRAPH, STEP_GRAPH)))

    def prefill(self, inputs: DecoderInputs[NDArray[Any]], thread_count: int) -> OnnxDecoderState:
        step_session = self.step_sessions.get_session(thread_count)
        return OnnxDecoderState(step_session, self.compute_context(inputs, thread_count))

    def compute_context(
        self, inputs: DecoderInputs[NDArray[Any]], thread_count: int
    ) -> DecoderContext[NDArray[Any]]:
        arrays = signatures.flatten_prefill_inputs(
            replace(inputs, features=inputs.features.astype(np.float32))
        )
        session, image_count = self.prefill_sessions.get_session(thread_count), len(inputs.features)
        names = [
            output.name.removeprefix(signatures.CONTEXT_OUTPUT_PREFIX)
            for output in session.get_outputs()
        ]
        context: dict[str, NDArray[Any]] = {}
        # Each result is copied out at once, so that the next run reuses the session's memory.
        for index in range(image_count):
            outputs = session.run(None, {name: rows[index, None] for name, rows in arrays.items()})
            for name, output in zip(names, outputs, strict=True):
                if index == 0:
                    context[name] = np.empty((image_count, *output.shape[1:]), output.dtype)
                context[name][index] = output[0]
        return signatures.unflatten_context(context)
