"""Selection of the limits on repetition in a compact model's captions.

A small model can loop, but some datasets repeat phrases on purpose. So n-gram blocking is enabled
only if few training captions violate it and it improves the validation score. Repeated words are
blocked whenever the training captions rarely have them.
"""

from dataclasses import replace

from cutline.evaluation.metrics.references import References
from cutline.inference.generation import GenerationConfig
from cutline.tokenization.words import compute_repeating_fraction, has_repeated_ngram
from cutline.training.distributed import ProcessGroup
from cutline.training.training_module import (
    MAX_CHECKED_CAPTIONS,
    MAX_REPEATING_FRACTION,
    DatasetSplit,
    TrainingModule,
    can_block_repetition,
)

_NGRAM_SIZES = (4, 3, 2)
_MAX_VIOLATING_FRACTION_WITH_OCR = 0.002  # blocking would misquote the text of those images


def select_repetition_limits(
    module: TrainingModule,
    train_split: DatasetSplit,
    validation_split: DatasetSplit,
    processes: ProcessGroup,
) -> float:
    """Set `module.constraints`. Return the fraction of captions that repeat without them."""
    captions = [
        (vocabulary, caption)
        for sample, vocabulary in zip(
            train_split.samples,
            train_split.inputs.get_copy_vocabularies(module.tokenizer),
            strict=True,
        )
        for caption in sample.captions
    ]
    captions = captions[:: len(captions) // MAX_CHECKED_CAPTIONS + 1]
    train_token_ids = [vocabulary.encode([caption])[0] for vocabulary, caption in captions]
    max_violation_count = len(captions) * (
        _MAX_VIOLATING_FRACTION_WITH_OCR
        if train_split.inputs.ocr_tokens
        else MAX_REPEATING_FRACTION
    )

    validation_split = validation_split.select_first(module.check_image_count)
    inputs = validation_split.inputs
    baseline = module.generate_tokens(inputs, GenerationConfig(), processes)
    candidates = [(module.constraints, baseline)]
    for size in _NGRAM_SIZES:
        indices = [
            index
            for index, hypothesis in enumerate(baseline)
            if has_repeated_ngram(hypothesis.token_ids, size)
        ]
        if (
            indices
            and sum(has_repeated_ngram(token_ids, size) for token_ids in train_token_ids)
            <= max_violation_count
        ):
            constraints = replace(module.constraints, no_repeat_ngram_size=size)
            regenerated = module.generate_tokens(
                inputs.select(indices), GenerationConfig(), processes, constraints
            )
            hypotheses = dict(enumerate(baseline)) | dict(zip(indices, regenerated, strict=True))
            candidates.append((constraints, list(hypotheses.values())))

    references = References([sample.captions for sample in validation_split.samples])
    metric = "cider" if references.has_cider else "rouge_l"
    texts = (module.decode_texts(hypotheses, inputs) for _, hypotheses in candidates)
    scores = [references.score(captions, metrics=[metric])[metric].mean() for captions in texts]
    ngram_size = candidates[scores.index(max(scores))][0].no_repeat_ngram_size
    module.set_repetition_limits(ngram_size, can_block_repetition(train_split))
    return compute_repeating_fraction(module.decode_texts(baseline, inputs))
