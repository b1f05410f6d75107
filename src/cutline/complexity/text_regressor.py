"""The caption model: a transformers text encoder with one output logit, and its stored form."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from cutline.complexity.training_data import TargetScale
from cutline.errors import CutlineError, create_corrupt_file_error
from cutline.features.extractor import get_public_name
from cutline.models.array_model import COMPLEXITY, ArrayModel
from cutline.models.model_directory import TOKENIZER_FILE
from cutline.utils.devices import DeviceConfig
from cutline.utils.hub import list_weight_files
from cutline.utils.progress import create_progress_bar
from cutline.utils.torch_devices import copy_to_device, create_autocast
from cutline.utils.transformers_logging import silence_transformers

WINDOW_TOKENS = 128

type Windows = list[list[int]]
"""The token ids of one text, in consecutive windows of at most `WINDOW_TOKENS`."""

_TOKENS_PER_BATCH = 2048
_LAYER_INDEX_PATTERN = re.compile(r"(?:^|\.)(?:layers?|block|h)\.(\d+)\.")
_MASK_TOKENS = ("[MASK]", "<mask>", "[UNK]", "<unk>")


def count_tokens(windows: Windows) -> int:
    return sum(map(len, windows))


class TextRegressor(nn.Module):
    """A text encoder with mean pooling and a linear head."""

    def __init__(self, encoder: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.encoder, self.tokenizer = encoder, tokenizer
        self.head = nn.Linear(encoder.config.hidden_size, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        positions = getattr(encoder.config, "max_position_embeddings", WINDOW_TOKENS + 2)
        special_count = tokenizer.num_special_tokens_to_add(False)
        self._window_length = min(WINDOW_TOKENS, positions - 2) - special_count

    @classmethod
    @silence_transformers()
    def from_pretrained(cls, directory: Path) -> Self:
        list_weight_files(directory)  # raises unless the weights are safetensors
        safe_options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        try:
            encoder = transformers.AutoModel.from_pretrained(
                directory, use_safetensors=True, dtype=torch.float32, **safe_options
            )
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(directory, **safe_options)
            model = cls(encoder, tokenizer.backend_tokenizer)
            model(model.tokenize_texts(["a"]))
        except Exception as error:  # transformers propagates its dependencies' exceptions
            cause = str(error).strip().partition("\n")[0]
            raise CutlineError(f"Cannot load {directory} as a text encoder: {cause}") from None
        return model

    @property
    def mask_token(self) -> str:
        return next(
            (token for token in _MASK_TOKENS if self.tokenizer.token_to_id(token) is not None), "_"
        )

    def unfreeze_top_layers(self, layer_count: int) -> None:
        """Freeze the rest. A `layer_count` above the encoder's depth unfreezes all of it."""
        depth = self.encoder.config.num_hidden_layers
        for name, parameter in self.encoder.named_parameters():
            match = _LAYER_INDEX_PATTERN.search(name)
            is_top_layer = match is not None and int(match[1]) >= depth - layer_count
            parameter.requires_grad_(is_top_layer or layer_count > depth)

    def train(self, mode: bool = True) -> Self:
        """Keep frozen modules in evaluation mode, because their dropout would only cost time."""
        super().train(mode)
        for module in self.encoder.modules():
            if {parameter.requires_grad for parameter in module.parameters()} == {False}:
                module.eval()
        return self

    def tokenize_texts(self, texts: Sequence[str]) -> list[Windows]:
        encodings = self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        for encoding in encodings:
            encoding.truncate(self._window_length)
        processed = map(self.tokenizer.post_process, encodings)
        return [[window.ids for window in (first, *first.overflowing)] for first in processed]

    def forward(self, texts: Sequence[Windows]) -> Tensor:
        """Return logits [texts], from the mean hidden state over all of each text's windows."""
        batch_size = max(len(texts), _TOKENS_PER_BATCH // WINDOW_TOKENS)
        batches = itertools.batched(itertools.chain.from_iterable(texts), batch_size)
        window_sums = torch.cat(list(map(self._sum_hidden_states, batches)))
        means = [
            sums.sum(0) / count_tokens(windows)
            for sums, windows in zip(window_sums.split(list(map(len, texts))), texts, strict=True)
        ]
        logits: Tensor = self.head(torch.stack(means))
        return logits[:, 0]

    def _sum_hidden_states(self, windows: Sequence[list[int]]) -> Tensor:
        """Return [windows, hidden_size]."""
        lengths = np.array(list(map(len, windows)))
        is_token = np.arange(lengths.max()) < lengths[:, None]
        padded = np.full(is_token.shape, self.encoder.config.pad_token_id or 0)
        padded[is_token] = np.concatenate(windows)
        input_ids, mask = copy_to_device([padded, is_token], self.head.weight.device)
        with create_autocast(input_ids.device):
            states: Tensor = self.encoder(
                input_ids=input_ids, attention_mask=mask
            ).last_hidden_state
        return (states.float() * mask[..., None]).sum(1)

    @torch.no_grad()
    def predict_logits(self, texts: Sequence[str]) -> np.ndarray:
        """Run the model in batches of similar length, longest first."""
        tokenized, logits = self.tokenize_texts(texts), np.empty(len(texts), np.float32)
        pending = sorted(range(len(texts)), key=lambda row: count_tokens(tokenized[row]))
        with create_progress_bar("Scoring", len(pending), "caption") as bar:
            while pending:
                batch_size = max(1, _TOKENS_PER_BATCH // count_tokens(tokenized[pending[-1]]))
                rows, pending[-batch_size:] = pending[-batch_size:], []
                logits[rows] = self([tokenized[row] for row in rows]).cpu().numpy()
                bar.update(len(rows))
        return logits


def save_caption_model(
    model: TextRegressor, scale: TargetScale, encoder_name: str, directory: Path
) -> None:
    encoder_config = model.encoder.config.to_dict()
    encoder_config.pop("_name_or_path", None)
    config = {
        "reads": "captions",
        "thresholds": scale.thresholds,
        "encoder": get_public_name(encoder_name),
        "config": encoder_config,
    }
    arrays = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
    ArrayModel(directory, config, arrays).write(COMPLEXITY)
    (directory / TOKENIZER_FILE).write_text(model.tokenizer.to_str(), "utf-8")


def load_caption_model(stored: ArrayModel, device: str) -> tuple[TextRegressor, TargetScale]:
    try:
        tokenizer = Tokenizer.from_str((stored.path / TOKENIZER_FILE).read_text("utf-8"))
        config = transformers.AutoConfig.for_model(**stored.config["config"])
        with torch.random.fork_rng([]):
            encoder = transformers.AutoModel.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
            model = TextRegressor(encoder, tokenizer)
        model.load_state_dict(
            {name: torch.from_numpy(array) for name, array in stored.arrays.items()}
        )
        scale = TargetScale(stored.config["thresholds"])
    except Exception as error:  # tokenizers raises plain Exceptions
        raise create_corrupt_file_error(stored.path, error) from None
    return model.eval().to(DeviceConfig.resolve(device).device), scale
