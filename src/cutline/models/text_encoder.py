"""SigLIP's text encoder, which embeds words and captions in the space of its image embeddings."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from cutline.models.config import VisionConfig
from cutline.models.convert_hf.vision import fuse_attention, read_tower_weights
from cutline.models.layers import create_module_list
from cutline.models.vision_encoder import EncoderBlock
from cutline.utils.hub import list_weight_files, read_checkpoint_json

_EMBEDDING_TABLE = "text_model.embeddings.token_embedding.weight"
_BATCH_SIZE = 32
_WORD_POSITION_COUNT = 4
_ACTIVE_PADDING_COUNT = 14


class TextEncoder(nn.Module):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        weights = read_tower_weights(directory, is_text=True, excluded_prefixes=(_EMBEDDING_TABLE,))
        hf_config = read_checkpoint_json(directory / "config.json").get("text_config", {})
        max_length, hidden_size = weights["positions"].shape
        config = VisionConfig(
            hidden_size=hidden_size,
            num_layers=hf_config.get("num_hidden_layers", 12),
            num_heads=hf_config.get("num_attention_heads", 12),
            intermediate_size=weights["blocks.0.mlp.down.weight"].shape[1],
            patch_size=1,
            image_size=max_length,
            layer_norm_eps=hf_config.get("layer_norm_eps", 1e-6),
            activation="gelu_tanh",
            num_prefix_tokens=0,
        )
        with torch.device("meta"):
            self.positions = nn.Parameter(torch.empty(max_length, hidden_size))
            self.blocks = create_module_list(EncoderBlock(config) for _ in range(config.num_layers))
            self.norm = nn.LayerNorm(hidden_size, eps=config.layer_norm_eps)
            self.pool = nn.Linear(hidden_size, weights["pool.weight"].shape[0])
        fuse_attention(weights, config)
        self.load_state_dict({name: weights[name] for name in self.state_dict()}, assign=True)
        self.requires_grad_(False)

        self._directory = directory
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        pad = read_checkpoint_json(directory / "tokenizer_config.json")["pad_token"]
        pad_id = self._tokenizer.token_to_id(pad["content"] if isinstance(pad, dict) else pad)
        self._tokenizer.enable_truncation(max_length)
        self._tokenizer.enable_padding(length=max_length, pad_id=pad_id)

    def embed(self, texts: Sequence[str]) -> Iterator[Tensor]:
        """Yield batches of unit vectors. Each text is truncated to SigLIP's 64 tokens."""
        for tokens in self._embed_batches(texts):
            for block in self.blocks:
                tokens, _ = block(tokens, torch.ones_like(tokens[..., :1]))
            yield self._pool_tokens(tokens)

    def embed_words(self, words: Sequence[str]) -> Iterator[Tensor]:
        """Approximate `embed` for single words, with under a third of the computation.

        SigLIP attends to its padding, but only a few padding positions vary between words. Those
        are identified on a sample and computed; the rest use their mean keys and values.
        """
        tokens = next(self._embed_batches(words[:: max(1, len(words) // _BATCH_SIZE)]))
        layer_means, variation = [], torch.zeros(tokens.shape[1], device=tokens.device)
        for block in self.blocks:
            # [2, words, heads, positions, head_size]
            key_values = torch.stack(block.project_qkv(tokens)[1:])
            layer_means.append(key_values.mean(1, keepdim=True))
            variance = key_values[1].float().var(0, correction=0).sum((0, 2))
            variation += variance / variance.sum().clamp(1e-12)
            tokens, _ = block(tokens, torch.ones_like(tokens[..., :1]))
        variation[:_WORD_POSITION_COUNT] = variation[-1] = torch.inf
        order = variation.argsort(descending=True, stable=True)
        active_count = _WORD_POSITION_COUNT + _ACTIVE_PADDING_COUNT
        active_positions, static_positions = (
            order[:active_count].sort().values,
            order[active_count:],
        )
        for batch in self._embed_batches(words):
            tokens = batch[:, active_positions]
            for block, layer_mean in zip(self.blocks, layer_means, strict=True):
                query, key, value = block.project_qkv(tokens)
                static = layer_mean[..., static_positions, :].expand(-1, len(tokens), -1, -1, -1)
                key, value = torch.cat([torch.stack([key, value]), static], dim=-2)
                attended = functional.scaled_dot_product_attention(query, key, value)
                tokens = tokens + block.out(attended.transpose(1, 2).flatten(2))
                tokens = tokens + block.mlp(block.mlp_norm(tokens))
            yield self._pool_tokens(tokens)

    def _embed_batches(self, texts: Sequence[str]) -> Iterator[Tensor]:
        """Yield input embeddings of the lowercased texts, as in SigLIP's training."""
        for batch in itertools.batched(map(str.lower, texts), _BATCH_SIZE):
            encodings = self._tokenizer.encode_batch(list(batch))
            embeddings = self._read_embeddings(torch.tensor([text.ids for text in encodings]))
            yield embeddings.to(self.positions) + self.positions

    def _read_embeddings(self, token_ids: Tensor) -> Tensor:
        """Read only the rows `token_ids`, because the table can take most of a gigabyte."""
        unique_ids, inverse = token_ids.unique(return_inverse=True)
        for path in list_weight_files(self._directory):
            with safe_open(path, "pt") as file:
                if _EMBEDDING_TABLE in file.keys():  # noqa: SIM118 (the handle is not a container)
                    table = file.get_slice(_EMBEDDING_TABLE)
                    return torch.cat([table[row : row + 1] for row in unique_ids.tolist()])[inverse]
        raise KeyError(_EMBEDDING_TABLE)

    def _pool_tokens(self, tokens: Tensor) -> Tensor:
        return functional.normalize(self.pool(self.norm(tokens[:, -1])).float(), dim=-1).cpu()
