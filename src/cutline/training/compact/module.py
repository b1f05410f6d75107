"""The compact model in training: a captioner and an optional fine-tuned encoder."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.decoding_captioner import DecodingCaptioner
from cutline.inference.generation import (
    DecodingConstraints,
)
from cutline.inference.torch_backend import TorchDecoder, TorchDecoderState, move_to_device
from cutline.models.captioner import Captioner, EncodedImages
from cutline.models.decoder_state import DecoderInputs
from cutline.models.vision_encoder import VisionEncoder
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.collator import TokenBatch
from cutline.training.training_module import TrainingModule

_MAX_INFERENCE_BATCH_SIZE = 128
_MAX_ACTIVATION_ELEMENTS, _MAX_CUDA_ACTIVATION_ELEMENTS = 60_000_000, 500_000_000
_MAX_ZOOM, _MAX_ROTATION_RADIANS, _MAX_LIGHTING_CHANGE = 0.15, 0.09, 0.2


class CompactModule(TrainingModule):
    def __init__(
        self,
        captioner: Captioner,
        tokenizer: CaptionTokenizer,
        constraints: DecodingConstraints,
        encoder: VisionEncoder | None = None,
        augmentation_strength: float = 0.0,
        top_layer_count: int = 0,
    ) -> None:
        """The inputs are cached features if there is no `encoder`, and otherwise pixels.

        With `top_layer_count`, they are the hidden states that enter the encoder's top layers.
        """
        super().__init__(tokenizer, constraints)
        self.captioner, self.encoder = captioner, encoder
        self.augmentation_strength, self.top_layer_count = augmentation_strength, top_layer_count
        # The class directions of invariance training. Checkpoints store them under this name.
        self.directions = nn.ParameterList()

    @property
    def inference_batch_size(self) -> int:
        config = self.captioner.config
        elements_per_image = (
            2 * config.num_layers * config.num_image_tokens * config.hidden_size
        ) + 16 * config.vocab_size
        if self.encoder is not None:
            elements_per_image += (
                4 * len(self.encoder.coverage) * self.encoder.config.intermediate_size
            )
        budget = (
            _MAX_CUDA_ACTIVATION_ELEMENTS
            if self.device.type == "cuda"
            else _MAX_ACTIVATION_ELEMENTS
        )
        return max(1, min(_MAX_INFERENCE_BATCH_SIZE, budget // elements_per_image))

    def prepare_inputs(self, inputs: CaptionerInputs) -> DecoderInputs[Tensor]:
        """Collate `inputs` on the device, and run the encoder if it is being fine-tuned."""
        return self._run_encoder(move_to_device(inputs.collate(self.tokenizer), self.device))

    def collate_inputs(self, inputs: CaptionerInputs) -> DecoderInputs[Tensor] | None:
        if inputs.ocr_tokens:  # each batch has another number of words
            return None
        return move_to_device(inputs.collate(self.tokenizer), self.device)

    def encode_tensors(self, inputs: DecoderInputs[Tensor]) -> EncodedImages:
        return self.captioner.encode_images(self._run_encoder(inputs))

    def _run_encoder(self, batch: DecoderInputs[Tensor]) -> DecoderInputs[Tensor]:
        if self.encoder is None:
            return batch
        if self.top_layer_count:
            features = self.encoder.run_top_layers(batch.features, self.top_layer_count)
        elif self.training and self.augmentation_strength:
            features = self.encoder(augment_images(batch.features, self.augmentation_strength))
        else:
            features = self.encoder(batch.features)
        return replace(batch, features=features)

    def encode_images(self, inputs: CaptionerInputs) -> EncodedImages:
        return self.captioner.encode_images(self.prepare_inputs(inputs))

    def compute_logits(self, encoded: EncodedImages, tokens: TokenBatch) -> Tensor:
        return self.captioner.forward(
            encoded, tokens.token_ids, tokens.positions, tokens.visible_until
        )

    def compute_bag_of_words_logits(self, encoded: EncodedImages) -> Tensor:
        return self.captioner.compute_bag_of_words_logits(encoded)

    def create_decoder_state(self, encoded: EncodedImages) -> TorchDecoderState:
        self.captioner.decoder.eval()
        return TorchDecoderState(self.captioner, encoded.context)

    def create_captioner(self) -> DecodingCaptioner:
        """Return the captioner of a frozen encoder's features, as the saved model will have it."""
        decoder = TorchDecoder(self.eval().captioner, str(self.device))
        return DecodingCaptioner(decoder, self.tokenizer, self.constraints)

    def prepare_self_critical(self) -> None:
        if self.captioner.concept_eraser:  # the eraser is valid only for the current visual tokens
            self.captioner.freeze_visual_path()
            if self.encoder:
                self.encoder.requires_grad_(False)

    @torch.no_grad()
    def compute_visual_tokens(
        self, inputs: CaptionerInputs, project: bool = True
    ) -> Iterator[Tensor]:
        """Yield the projector's or the encoder's tokens in eval mode, as batches on the CPU."""
        self.eval()
        for batch in map(self.prepare_inputs, self.split_into_batches(inputs)):
            tokens, thumbnails = batch.features, batch.thumbnails
            yield (self.captioner.project_images(tokens, thumbnails) if project else tokens).cpu()


def augment_images(pixels: Tensor, strength: float) -> Tensor:
    """Randomly crop, rotate and change the brightness and contrast of [images, size, size, 3].

    There are no flips or hue changes, as captions mention left, right, text and colors.
    """
    noise = strength * (2 * torch.rand(7, len(pixels), device=pixels.device) - 1)
    scale = 1 - _MAX_ZOOM * noise[:2].abs()
    shift, angle = (1 - scale) * noise[2:4] / strength, _MAX_ROTATION_RADIANS * noise[4]
    cos, sin = angle.cos(), angle.sin()
    entries = [scale[0] * cos, -scale[1] * sin, shift[0], scale[0] * sin, scale[1] * cos, shift[1]]
    images: Tensor = pixels.permute(0, 3, 1, 2).float()  # [images, 3, size, size]
    with torch.autocast(
        pixels.device.type, enabled=False
    ):  # bfloat16 is too coarse for coordinates
        transforms = torch.stack(entries, dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(transforms, list(images.shape), align_corners=False)
        images = functional.grid_sample(
            images, grid, padding_mode="reflection", align_corners=False
        )
    brightness, contrast = 1 + _MAX_LIGHTING_CHANGE * noise[5:, :, None, None, None]
    mean = images.mean((1, 2, 3), keepdim=True)
    images = brightness * (mean + contrast * (images - mean))
    return images.clamp(0, 255).permute(0, 2, 3, 1)
