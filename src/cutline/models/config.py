"""Model configurations: enough to rebuild a model or to run its ONNX graphs without torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from cutline.errors import CutlineError
from cutline.utils.devices import Precision
from cutline.utils.serialization import Key

# The input sizes of the OCR encoder (per word) and of the color sampler (in pixels).
LAYOUT_FEATURE_COUNT, HASHES_PER_WORD, HASH_BUCKET_COUNT = 129, 3, 4096
THUMBNAIL_SIZE = 64

ModelKind = Literal["compact", "adapter", "retrieval"]


@dataclass(frozen=True)
class VisionConfig:
    """The architecture of a vision transformer."""

    hidden_size: Annotated[int, Key("width")]
    num_layers: Annotated[int, Key("layers")]
    num_heads: Annotated[int, Key("heads")]
    intermediate_size: Annotated[int, Key("hidden")]
    patch_size: Annotated[int, Key("patch")]
    image_size: Annotated[int, Key("size")]
    layer_norm_eps: Annotated[float, Key("eps")]
    activation: str
    """`gelu`, `gelu_tanh` or `swiglu`."""
    num_prefix_tokens: Annotated[int, Key("prefix_tokens")]
    """Class and register tokens. With none, attention pools the patches, as in SigLIP."""

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size


@dataclass(frozen=True)
class EncoderConfig:
    """Everything that determines the features. A mismatch would degrade captions silently."""

    name: str
    revision: str
    """A hash of the checkpoint's files."""
    vision: Annotated[VisionConfig, Key("shape")]
    grid_size: Annotated[int, Key("grid")]
    merges: tuple[int, ...]
    """The number of tokens merged in each layer."""
    resize: str = "squash, bilinear"
    connector_size: Annotated[int | None, Key("connector", omit_if_none=True)] = None
    """For a `VisionTower`, which has no summary token, the language model's hidden size."""

    @property
    def feature_shape(self) -> tuple[int, int]:
        if self.connector_size:
            return self.grid_size**2, self.connector_size
        return 1 + self.grid_size**2, self.vision.hidden_size


@dataclass(frozen=True)
class CaptionerConfig:
    """The architecture of a `Captioner`."""

    num_image_tokens: Annotated[int, Key("tokens")]
    feature_size: Annotated[int, Key("channels")]
    vocab_size: Annotated[int, Key("vocabulary")]
    max_positions: Annotated[int, Key("positions")]
    hidden_size: Annotated[int, Key("width")]
    num_layers: Annotated[int, Key("layers")]
    num_heads: Annotated[int, Key("heads")]
    intermediate_size: Annotated[int, Key("hidden")]
    activation: str = "gelu"
    layer_norm_eps: Annotated[float, Key("eps")] = 1e-5
    projector_type: Annotated[str, Key("bridge")] = "grid"
    num_projector_tokens: Annotated[int, Key("bridge_tokens")] = 0
    """The projector's output tokens, excluding the summary. 0 means one for each region."""
    use_lexical_prior: Annotated[bool, Key("hints")] = True
    use_word_priors: Annotated[bool, Key("priors")] = True
    """Whether there is an output bias and a bag-of-words head. GPT-2 has neither."""
    tie_embeddings: Annotated[bool, Key("tied")] = True
    """Whether the input and output embeddings are one table."""
    num_ocr_layers: Annotated[int, Key("text_layers")] = 0
    """The OCR encoder's layers. 0 disables OCR."""
    use_concept_erasure: Annotated[bool, Key("erases")] = False
    """Whether a nuisance attribute is erased from the visual tokens."""
    num_columns: Annotated[int | None, Key("columns", omit_if_none=True)] = None
    """The number of input columns, each of which is a token in cross-attention."""

    @property
    def num_visual_tokens(self) -> int:
        return 1 + self.num_projector_tokens if self.num_projector_tokens else self.num_image_tokens


@dataclass(frozen=True)
class AdapterConfig:
    """A LoRA adapter and the pretrained vision-language model that it belongs to."""

    base: str
    """`OWNER/NAME@COMMIT` on the hub. Empty if the model directory holds a copy of the base."""
    prompt: str
    scale: float
    """LoRA's alpha divided by its rank."""
    prefix_ids: tuple[int, ...] = ()
    """The prompt's tokens before the image tokens. Only SmolVLM's are stored."""
    suffix_ids: tuple[int, ...] = ()
    """The prompt's tokens after the image tokens, except the last, which acts as BOS."""
    column_token_count: int = 0
    """The fixed number of tokens after the image that hold the row's input columns."""


@dataclass(frozen=True)
class ModelConfig:
    """The contents of `cutline.json`."""

    stored_encoder: Annotated[EncoderConfig | None, Key("encoder")]
    """None for an adapter that runs in transformers."""
    precision: Precision
    """The precision of the encoder that computed the training features."""
    stored_captioner: Annotated[CaptionerConfig | None, Key("captioner")] = None
    """None unless the model is a compact one."""
    no_repeat_ngram_size: Annotated[int, Key("no_repeat")] = 0
    """An n-gram of this size may not repeat within a caption. 0 disables the constraint."""
    max_length: Annotated[int | None, Key("length")] = None
    """The maximum caption length in tokens. None means `captioner.max_positions`."""
    boundary_token_ids: Annotated[tuple[int, int] | None, Key("ends")] = None
    """The BOS and EOS token ids, if the tokenizer is a pretrained model's."""
    has_onnx_graphs: Annotated[bool, Key("graphs")] = True
    """False for a converted transformers checkpoint, whose decoder runs in torch."""
    ocr_image_size: Annotated[int, Key("reading_size")] = 0
    """The longer image side, in pixels, for text detection. 0 disables OCR."""
    export_precision: Annotated[Precision | None, Key("exported")] = None
    """The precision of an export's graphs. None if the model is not an export."""
    adapter: AdapterConfig | None = None
    blocks_repetition: bool = False
    """Whether decoding avoids doubled words and repeated word trigrams."""
    is_refitted: Annotated[bool, Key("refitted")] = False
    """Whether the model also trained on its validation images."""
    unusable_reasons: tuple[str, ...] = ()
    """The reasons of the training verdict, if it found the model not fit to use."""
    caption_column: Annotated[str | None, Key("caption_column", omit_if_none=True)] = None
    """The column of the training table that held the captions."""
    input_columns: tuple[str, ...] = ()
    """The columns that the model needs from each image's row. A value may be empty."""
    checked_columns: tuple[str, ...] = ()
    """The columns, inputs or not, that a caption is checked against if its row has them."""
    has_checks: bool = False
    """Whether the model has a `CaptionChecker`."""
    has_reranker: bool = False
    """Whether the default search is replaced by sampling and a `Reranker`."""
    has_rectifier: bool = False
    """Whether a `Rectifier` crops photos to the item, as the model was trained on scans."""

    @property
    def kind(self) -> ModelKind:
        return "compact" if self.stored_captioner else "adapter" if self.adapter else "retrieval"

    @property
    def column_token_count(self) -> int:
        return self.adapter.column_token_count if self.adapter else 0

    @property
    def has_decoder_graphs(self) -> bool:
        return self.has_onnx_graphs and self.kind != "retrieval"

    @property
    def encoder(self) -> EncoderConfig:
        if self.stored_encoder is None:
            raise CutlineError(
                "This needs the model's image encoder, which Cutline cannot separate from a model "
                "that runs in transformers. Use a compact model, or an adapter of SmolVLM."
            )
        return self.stored_encoder

    @property
    def captioner(self) -> CaptionerConfig:
        if self.stored_captioner is None:
            raise CutlineError(f"This needs a compact model, but the model's kind is {self.kind}.")
        return self.stored_captioner


@dataclass(frozen=True)
class NoiseConfig:
    """Training-time regularization. The field names are recipe keys."""

    dropout: float = 0.0
    feature_dropout: float = 0.0
    feature_noise: float = 0.0
    region_dropout: float = 0.0
    word_dropout: float = 0.0


NO_NOISE = NoiseConfig()
