"""The subword tokenizer: trained on captions, or loaded from a pretrained model."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from cutline.errors import CutlineError, create_corrupt_file_error

BOUNDARY_TOKEN_ID = 0
"""Both BOS and EOS in a trained vocabulary. No text encodes to it, and padding has no id."""

# Letters, digits and punctuation never share a token, so no text can spell a reserved token.
_PRE_TOKEN_PATTERN = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s"
_RESERVED_TOKENS = ["<boundary>", *(f"<0x{byte:02X}>" for byte in range(256))]
FIRST_SUBWORD_ID = len(_RESERVED_TOKENS)
_ENCODE_BATCH_SIZE = 10_000
_DEFAULT_BOUNDARY_TOKENS = (("<|endoftext|>", "<|endoftext|>"), ("[CLS]", "[SEP]"), ("<s>", "</s>"))


class CaptionTokenizer:
    """Wraps a `tokenizers.Tokenizer`, and adds no special tokens when it encodes."""

    def __init__(
        self, tokenizer_json: str, boundary_token_ids: tuple[int, int] | None = None
    ) -> None:
        """`boundary_token_ids` are a pretrained tokenizer's BOS and EOS ids."""
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # tokenize them as text in a caption
        self.boundary_token_ids = boundary_token_ids
        self.bos_token_id, self.eos_token_id = boundary_token_ids or (BOUNDARY_TOKEN_ID,) * 2
        # The space makes a caption's first word the same token as in any other position.
        self.caption_prefix = "" if boundary_token_ids else " "

    @classmethod
    def load(cls, path: Path, boundary_token_ids: tuple[int, int] | None) -> Self:
        try:
            return cls(path.read_text("utf-8"), boundary_token_ids)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise create_corrupt_file_error(path, error) from None

    @classmethod
    def from_pretrained(
        cls, directory: Path, boundary_token_ids: tuple[int, int] | None = None
    ) -> Self:
        """Load the tokenizer of a transformers checkpoint."""
        json_path, *bpe_paths = (
            directory / name for name in ("tokenizer.json", "vocab.json", "merges.txt")
        )
        if not json_path.is_file() and not all(path.is_file() for path in bpe_paths):
            raise CutlineError(
                f"{directory} has no tokenizer.json. Add it with the tokenizer's save_pretrained."
            )
        try:
            tokenizer = (
                Tokenizer.from_file(str(json_path))
                if json_path.is_file()
                else ByteLevelBPETokenizer(str(bpe_paths[0]), str(bpe_paths[1]))
            )
        except Exception as error:  # tokenizers raises plain Exceptions
            raise create_corrupt_file_error(
                json_path if json_path.is_file() else bpe_paths[0], error
            ) from None
        for bos_token, eos_token in () if boundary_token_ids else _DEFAULT_BOUNDARY_TOKENS:
            bos_id, eos_id = tokenizer.token_to_id(bos_token), tokenizer.token_to_id(eos_token)
            if bos_id is not None and eos_id is not None:
                boundary_token_ids = bos_id, eos_id
        if boundary_token_ids is None:
            raise CutlineError(f"The tokenizer in {directory} has no BOS and EOS tokens.")
        return cls(tokenizer.to_str(), boundary_token_ids)

    @classmethod
    def train(cls, captions: Sequence[str], vocabulary_size: int, min_frequency: int) -> Self:
        """Train about `vocabulary_size` subwords seen `min_frequency` times, plus each character.

        BPE proposes the subwords, and a unigram model segments with them. Any text round-trips:
        character tokens keep generated text valid, and byte fallback covers unseen characters.
        """
        texts = [" " + caption for caption in captions]
        bpe = _create_tokenizer(models.BPE())
        # Most merges are only intermediate steps to a longer subword, and are dropped below.
        trainer = trainers.BpeTrainer(
            vocab_size=2 * vocabulary_size, min_frequency=min_frequency, show_progress=False
        )
        bpe.train_from_iterator(texts, trainer)
        counts = Counter(
            token_id
            for batch in itertools.batched(texts, _ENCODE_BATCH_SIZE)
            for encoding in bpe.encode_batch_fast(batch)
            for token_id in encoding.ids
        )
        subword_counts = {
            str(bpe.id_to_token(token_id)): count
            for token_id, count in counts.most_common(vocabulary_size)
        }
        characters = sorted(token for token in bpe.get_vocab() if len(token) == 1)
        token_counts = dict.fromkeys([*_RESERVED_TOKENS, *characters], 0) | subword_counts
        log_probabilities = [
            (token, math.log((count + 0.1) / counts.total()))
            for token, count in token_counts.items()
        ]
        return cls(
            _create_tokenizer(
                models.Unigram(log_probabilities, BOUNDARY_TOKEN_ID, byte_fallback=True)
            ).to_str()
        )

    def with_whole_tokens(self, texts: Sequence[str]) -> Self:
        """Return a copy in which each of `texts` is one token, with and without a leading space."""
        tokenizer = Tokenizer.from_str(self.to_json())
        tokenizer.add_tokens([prefix + text for text in texts for prefix in (" ", "")])
        return type(self)(tokenizer.to_str(), self.boundary_token_ids)

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def encode(self, captions: Sequence[str]) -> list[list[int]]:
        return self.encode_fragments([self.caption_prefix + text for text in captions])

    def encode_fragments(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, token_ids: Sequence[int]) -> str:
        text = self.decode_fragment(token_ids)
        return text.strip() if self.boundary_token_ids else text.removeprefix(" ")

    def decode_fragment(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids)))

    @cached_property
    def token_ids(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def get_token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def get_token(self, token_id: int) -> str:
        return str(self._tokenizer.id_to_token(token_id))

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())


def _create_tokenizer(model: models.Model) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_PRE_TOKEN_PATTERN), "isolated")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer
