"""The `FeatureCaptioner` of a trained model: it binds the input columns, and checks the result."""

from dataclasses import dataclass, replace

from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.checks.caption_checker import CaptionChecker, pool_features
from cutline.inference.feature_model import FeatureCaptioner
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption
from cutline.models.config import ModelConfig


@dataclass(frozen=True)
class CheckedCaptioner:
    captioner: FeatureCaptioner
    model_config: ModelConfig
    checker: CaptionChecker

    def generate_captions(
        self, inputs: CaptionerInputs, config: GenerationConfig, thread_count: int
    ) -> list[Caption]:
        inputs = replace(inputs, input_columns=self.model_config.input_columns)
        captions = self.captioner.generate_captions(inputs, config, thread_count)
        embeddings = pool_features(inputs.features, self.model_config.encoder)
        self.checker.review_captions(captions, inputs.list_rows(), embeddings)
        return captions
