"""The recipe: every setting of a training run. Attribute docstrings are shown to users."""

import math
import textwrap
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from cutline.models.config import ModelKind
from cutline.training.settings import Settings


def _split_on_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [name for part in value.split(",") if (name := part.strip())]


def _parse_boolean_alias(value: Any) -> str:
    text = str(value).lower()
    return {"true": "always", "on": "always", "false": "never", "off": "never"}.get(text, text)


ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_split_on_commas)]
Fraction = Annotated[float, Field(ge=0, le=0.95)]


class ModelSettings(Settings):
    kind: ModelKind
    """compact trains a small decoder. adapter trains LoRA weights for a pretrained model.
    retrieval chooses among the training captions."""
    refit: Annotated[Literal["auto", "always", "never"], BeforeValidator(_parse_boolean_alias)]
    """Whether to train again on the train and validation splits together, once validation has
    chosen the number of epochs. auto does if there are up to 800 images and a test split."""
    rerank: Annotated[Literal["auto", "never"], BeforeValidator(_parse_boolean_alias)]
    """auto lets a compact model choose among samples by the captions of similar training images,
    if that beats beam search on the validation split."""
    rectify: Annotated[Literal["auto", "never"], BeforeValidator(_parse_boolean_alias)]
    """auto lets a model that is trained on scans find the item in a photo, and correct its
    perspective before captioning."""


class AdapterSettings(Settings):
    name: str
    """A transformers image-text-to-text checkpoint: a Hugging Face hub name or a directory."""
    prompt: str
    """The instruction that the model gets with each image."""
    rank: Annotated[int, Field(ge=1, le=256)]
    """The rank of the LoRA weights, which are added to every projection of the language model."""
    scale: PositiveFloat
    """LoRA's alpha divided by its rank."""


class EncoderSettings(Settings):
    name: str
    """A ViT, SigLIP or DINOv2 checkpoint: a Hugging Face hub name or a directory."""
    size: Annotated[int, Field(ge=0, le=1024)]
    """The size in pixels of the square that images are resized to. 0 uses the checkpoint's size."""
    grid: Annotated[int, Field(ge=0, le=32)]
    """An image is cached as a pooled token and a grid by grid set of region tokens. 0 keeps every
    patch token."""
    merges: tuple[NonNegativeInt, ...]
    """Token merging: the number of tokens that each layer removes. More is faster and loses
    detail."""
    precision: Literal["auto", "int8", "float"]
    """auto is int8 on a CPU and float on a GPU."""
    unfreeze: NonNegativeInt | Literal["all", "auto"]
    """The number of top layers to fine-tune, or all. auto is all on a GPU and 0 on a CPU."""
    rate_share: PositiveFloat
    """The learning-rate multiplier of an unfrozen encoder."""
    augmentation: Annotated[float, Field(ge=0, le=3)]
    """The strength of random crop, rotation, brightness and contrast for an unfrozen encoder. At
    0, the outputs of its frozen layers are cached."""


class ProjectorSettings(Settings):
    kind: Literal["grid", "queries", "informative", "linear"]
    """The projector type. grid keeps or average-pools the region tokens. queries attends to them
    with learned queries. informative keeps the top tokens by a learned score. linear is
    transformers' projection, with no feature noise or dropout."""
    tokens: Annotated[int, Field(ge=0, le=1024)]
    """The number of output tokens, excluding the pooled token. 0 is one for each region token."""


class OcrSettings(Settings):
    read: Annotated[Literal["auto", "always", "never"], BeforeValidator(_parse_boolean_alias)]
    """Whether the model uses OCR. auto enables it if the captions quote text in their images."""
    size: Annotated[int, Field(ge=0, le=4096)]
    """The longer image side in pixels for text detection. 0 chooses from 480 to 960, by the
    median image size."""
    lines: Literal["used", "all"]
    """used skips recognition of text lines at positions that the captions never quote."""
    layers: Annotated[int, Field(ge=1, le=12)]
    """The number of transformer layers over the OCR tokens."""
    recognizer: str
    """The text recognition model: one of RapidOCR's names, such as cyrillic_PP-OCRv5_rec_mobile,
    or the path of a PP-OCR ONNX file. If empty, PP-OCRv6 small."""


class VocabularySettings(Settings):
    name: str
    """A pretrained tokenizer: a Hugging Face hub name or a directory. If empty, a tokenizer is
    trained on the captions."""
    size: Annotated[int, Field(ge=1, le=100_000)]
    """The maximum number of subwords to learn. Every character in the captions is added."""
    least_count: PositiveInt
    """The minimum frequency of a word. Rarer words are split into subwords."""
    hints: NonNegativeInt
    """With a SigLIP encoder, the number of most frequent words whose image-word similarity is
    added to the logits (the lexical prior)."""


class DecoderSettings(Settings):
    name: str
    """A pretrained GPT-2 checkpoint, which also sets the tokenizer and the sizes. If empty, the
    decoder is trained from scratch."""
    width: Annotated[int, Field(ge=8, le=4096)]
    """The hidden size."""
    layers: Annotated[int, Field(ge=1, le=48)]
    """The number of transformer layers."""
    heads: PositiveInt
    """The number of attention heads. It must divide the width."""

    @model_validator(mode="after")
    def _check_heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads={self.heads} does not divide width={self.width}")
        return self


class RegularizationSettings(Settings):
    dropout: Fraction
    """The dropout probability in the decoder."""
    feature_dropout: Fraction
    """The fraction of an image's feature channels dropped at each step."""
    feature_noise: NonNegativeFloat
    """The standard deviation of Gaussian noise added to the standardized features."""
    region_dropout: Fraction
    """The fraction of an image's region tokens dropped at each step."""
    word_dropout: Fraction
    """The fraction of OCR tokens whose text is masked, leaving only their layout features. 0 also
    disables the distractor words."""
    label_smoothing: Fraction
    """The probability mass of each target that is spread uniformly over the vocabulary."""
    consensus: Annotated[float, Field(ge=0, le=1)]
    """With three or more captions per image, how strongly to weight each by its CIDEr against
    the others."""
    gist_weight: NonNegativeFloat
    """The weight of the auxiliary bag-of-words loss, which predicts a caption's tokens from the
    image alone."""


class TrainingSettings(Settings):
    epochs: NonNegativeInt
    """The number of cross-entropy epochs. 0 skips to self-critical training."""
    least_steps: NonNegativeInt
    """The minimum number of steps, for which epochs are added. Setting epochs disables it."""
    batch_captions: PositiveInt
    """The approximate batch size, in captions. It is reduced for very long captions."""
    accumulation: Annotated[int, Field(ge=1, le=1024)]
    """Gradient accumulation steps. They reduce memory use and do not change the batch size."""
    rate: PositiveFloat
    """AdamW's peak learning rate."""
    warm_up: Fraction
    """The fraction of the steps used for linear warmup. Cosine decay follows."""
    weight_decay: NonNegativeFloat
    """AdamW's weight decay, applied to matrices only."""
    patience: PositiveInt
    """Early stopping: the number of epochs without a lower validation loss. It is at least a
    third of the epochs."""
    saved_epoch: Literal["best", "last"]
    """best saves the epoch with the lowest validation loss. last disables early stopping."""
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    """Seeds the split, the weight initialization, the batch order and the noise."""

    def count_epochs(self, steps_per_epoch: int) -> int:
        return self.epochs and max(self.epochs, math.ceil(self.least_steps / steps_per_epoch))


RewardName = Literal["cider", "meteor", "bleu", "rouge_l", "facts"]


class SelfCriticalSettings(Settings):
    epochs: NonNegativeInt
    """The number of self-critical epochs, which follow those of [training]."""
    reward: RewardName | dict[RewardName, NonNegativeFloat]
    """cider, meteor, bleu, rouge_l, facts, or a weighted sum: { cider = 1, facts = 2 }."""
    facts: ColumnNames
    """The columns whose values a caption must state to get the facts reward."""
    baseline: Literal["mean", "greedy"]
    """The reward baseline: the mean of the image's other samples, or its greedy caption."""
    samples: Annotated[int, Field(ge=1, le=64)]
    """The number of captions sampled per image."""
    temperature: Annotated[float, Field(gt=0, le=10)]
    """The sampling temperature. Lower values give samples closer to beam search's output."""
    batch_pictures: PositiveInt
    """The batch size, in images."""
    rate: PositiveFloat
    """AdamW's initial learning rate."""
    halvings: Annotated[int, Field(ge=0, le=30)]
    """How many times the learning rate is halved, at even intervals."""

    @property
    def reward_weights(self) -> dict[str, float]:
        weights = {self.reward: 1.0} if isinstance(self.reward, str) else self.reward
        return {name: weight for name, weight in weights.items() if weight}

    @field_validator("reward", mode="before")
    @classmethod
    def _lowercase_name(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_reward_and_baseline(self) -> Self:
        if not self.reward_weights:
            raise ValueError("reward needs a weight above 0")
        if "facts" in self.reward_weights and not self.facts:
            raise ValueError("reward='facts' needs columns in self_critical.facts")
        if self.baseline == "mean" and self.samples < 2:
            raise ValueError(f"baseline='mean' needs 2 or more samples, but samples={self.samples}")
        return self


class InvarianceSettings(Settings):
    nuisance: str
    """A column to erase from the visual tokens with LEACE, such as a print style. May be empty."""
    keep: ColumnNames
    """The columns that the visual tokens are trained to cluster by."""
    weight: NonNegativeFloat
    """The weight of the clustering loss."""

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.nuisance.casefold() in map(str.casefold, self.keep):
            raise ValueError(f"nuisance='{self.nuisance}' cannot also be in keep")
        if self.keep and not self.nuisance:
            raise ValueError("keep needs a column in invariance.nuisance")
        return self

    @property
    def columns(self) -> list[str]:
        return [self.nuisance, *self.keep] if self.nuisance else []


class Recipe(Settings):
    model: ModelSettings
    adapter: AdapterSettings
    encoder: EncoderSettings
    bridge: ProjectorSettings
    text: OcrSettings
    vocabulary: VocabularySettings
    decoder: DecoderSettings
    regularisation: RegularizationSettings
    training: TrainingSettings
    self_critical: SelfCriticalSettings
    invariance: InvarianceSettings

    def get_value(self, key: str) -> Any:
        section, _, name = key.partition(".")
        return getattr(getattr(self, section), name)

    @classmethod
    def is_integer_key(cls, key: str) -> bool:
        section, _, name = key.partition(".")
        section_type: Any = cls.model_fields[section].annotation
        return section_type.model_fields[name].annotation is not float

    def with_updates(self, **sections: dict[str, Any]) -> Self:
        return self.model_copy(
            update={
                name: getattr(self, name).model_copy(update=sections[name]) for name in sections
            }
        )

    def dump_for_fingerprint(self) -> dict[str, Any]:
        """Omit the keys that have no effect, so that a new key does not prevent resuming."""
        values = self.model_dump()
        if self.model.kind != "adapter":
            del values["adapter"]
        del values["model"]["rerank"], values["model"]["rectify"]
        if self.training.saved_epoch == "best":
            del values["training"]["saved_epoch"]
        if values["model"] == {"kind": "compact", "refit": "never"}:
            del values["model"]
        if not self.text.recognizer:
            del values["text"]["recognizer"]
        return values

    def to_toml(self) -> str:
        """Return the recipe as TOML, with each key's description as a comment."""
        lines = []
        for name, section in self:
            lines += ["", f"[{name}]"]
            for key, value in section.model_dump().items():
                description = type(section).model_fields[key].description
                lines += textwrap.wrap(description, 98, initial_indent="# ", subsequent_indent="# ")
                lines.append(f"{key} = {format_toml_value(value)}")
        return "\n".join(lines[1:]) + "\n"


def format_value(value: object) -> str:
    """Format a setting's value for a table or a report."""
    return f"{value:.3g}" if isinstance(value, float) else format_toml_value(value).strip('"')


def format_toml_value(value: object) -> str:
    """Format `value` as TOML on one line."""
    if isinstance(value, dict):
        pairs = (f"{key} = {format_toml_value(member)}" for key, member in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_toml_value, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()
