"""Repeated cross-validation, grouped by image, of the models that predict complexity from captions.

Each outer fold has an inner validation split, which makes every choice. BERT's 30 fits need a GPU.
Embeddings and BERT's predictions that are already in the work directory are not computed again.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from harness import print_metrics
from scipy.special import expit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeCV

import cutline
from cutline.complexity.embedding_probe import EmbeddedExamples, EmbeddingProbe, fit_probe
from cutline.evaluation.bootstrap import bootstrap_statistic, compute_interval
from cutline.evaluation.statistics import compute_pearson
from cutline.utils.torch_devices import create_autocast, resolve_torch_device

SIGLIP, BERT = "google/siglip2-base-patch16-224", "google-bert/bert-base-uncased"
LOW_COUNT, HIGH_COUNT = 15, 85
FOLD_COUNT, REPEAT_COUNT, CAPTION_COUNT = 5, 3, 5
FROZEN_LAYERS, MAX_TOKENS, BATCH_IMAGES, EPOCHS = 8, 24, 25, 2
TRAINING_FRACTIONS = (0.125, 0.25, 0.5)


class Corpus:
    def __init__(self, path):
        samples = cutline.read_dataset(path, find_pictures=False).items
        self.texts = [text for sample in samples for text in sample.captions]
        self.images = np.repeat(np.arange(len(samples)), [len(row.captions) for row in samples])
        self.counts = np.array([float(row.columns["distinct_regions"]) for row in samples])
        self.targets = np.interp(self.counts, (LOW_COUNT, HIGH_COUNT), (0, 1)).astype(np.float32)
        self.has_class = np.isin(self.targets, (0, 1))
        self.is_random = np.array([row.columns["sample"] == "random" for row in samples])

    def average_by_image(self, values):
        return np.bincount(self.images, values) / np.bincount(self.images)

    def predict_out_of_fold(self, fit_and_predict):
        """Return probabilities [repeats, captions]. The callback takes two arrays of images."""
        predictions = np.zeros((REPEAT_COUNT, len(self.texts)))
        for repeat, fold in np.ndindex(REPEAT_COUNT, FOLD_COUNT):
            folds = np.random.default_rng(repeat).permutation(len(self.counts)) % FOLD_COUNT
            rest = np.random.default_rng(fold).permutation(np.flatnonzero(folds != fold))
            validation, train = np.split(rest, [len(rest) // 10])
            is_held_out = folds[self.images] == fold
            predictions[repeat, is_held_out] = fit_and_predict(train, validation)[is_held_out]
        return predictions

    def print_scores(self, name, predictions):
        """Intervals resample the images, for the mean over the repeats."""
        is_correct = (predictions > 0.5) == (self.targets[self.images] > 0.5)
        accuracies = self.average_by_image(is_correct.mean(0))[self.has_class]
        outputs = np.array([self.average_by_image(row)[self.is_random] for row in predictions])
        counts = self.counts[self.is_random]

        def estimate(statistic, count):
            resampled = bootstrap_statistic(statistic, count, 500)
            return [float(statistic(np.arange(count)[None])[0]), *compute_interval(resampled)]

        def correlate(rows):
            return np.mean([compute_pearson(row[rows], counts[rows]) for row in outputs], 0)

        accuracy = estimate(lambda rows: accuracies[rows].mean(1), len(accuracies))
        print_metrics(name, accuracy=accuracy, pearson=estimate(correlate, len(counts)))


def get_or_compute(path, compute):
    if not path.exists():
        np.save(path, compute())
    return np.load(path)


def run_bag_of_words(corpus):
    def fit_and_predict(train, validation):
        """The penalty is the best on `validation`. The vocabulary is from `train` alone."""
        is_train, is_validation = (np.isin(corpus.images, rows) for rows in (train, validation))
        vectorizer = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), min_df=2)
        features = vectorizer.fit(np.compress(is_train, corpus.texts)).transform(corpus.texts)
        rows = np.flatnonzero(is_train | is_validation)
        split = np.flatnonzero(is_train[rows]), np.flatnonzero(is_validation[rows])
        ridge = RidgeCV((3, 10), cv=[split])
        return ridge.fit(features[rows], corpus.targets[corpus.images[rows]]).predict(features)

    return corpus.predict_out_of_fold(fit_and_predict)


def run_probe(corpus, embeddings, is_classification, fraction=1.0):
    targets = corpus.targets if is_classification else np.tanh(corpus.counts / 80).astype("f")

    def select_examples(images):
        rows = np.isin(corpus.images, images)
        return EmbeddedExamples(embeddings[rows], targets[corpus.images[rows]], corpus.images[rows])

    def fit_and_predict(train, validation):
        train = train[: round(fraction * len(train))]
        validation = validation[corpus.has_class[validation]] if is_classification else validation
        weight, bias = fit_probe(*map(select_examples, (train, validation)), is_classification)
        return expit(embeddings @ weight + bias)

    return corpus.predict_out_of_fold(fit_and_predict)


def run_bert(corpus, name, is_loss_by_image):
    """Fine-tune the top layers as `learn` does, but on cached activations and in larger batches."""
    from transformers import AutoModel, AutoTokenizer

    device, options = resolve_torch_device("auto"), {"truncation": True, "max_length": MAX_TOKENS}
    encoder = AutoModel.from_pretrained(name).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(corpus.texts, padding="max_length", return_tensors="pt", **options)
    token_ids, masks = tokens["input_ids"].to(device), tokens["attention_mask"].bool().to(device)
    with torch.no_grad(), create_autocast(device):
        batches = zip(token_ids.split(2048), masks.split(2048), strict=True)
        outputs = (encoder(*batch, output_hidden_states=True) for batch in batches)
        states = torch.cat([output.hidden_states[FROZEN_LAYERS] for output in outputs])
    first_rows = np.searchsorted(corpus.images, np.arange(len(corpus.counts)))
    image_rows = torch.tensor(first_rows[:, None] + np.arange(CAPTION_COUNT), device=device)
    targets = torch.tensor(corpus.targets[corpus.images], device=device)

    def compute_loss(logits, rows):
        pair = (
            values.mean(1) if is_loss_by_image else values for values in (logits, targets[rows])
        )
        return torch.nn.functional.binary_cross_entropy_with_logits(*pair)

    def fit_and_predict(train, validation):
        layers = copy.deepcopy(encoder.encoder.layer[FROZEN_LAYERS:])
        head = torch.nn.Linear(states.shape[-1], 1, device=device)
        torch.nn.init.zeros_(head.weight)

        def compute_logits(rows):
            hidden, mask = states[rows], masks[rows]
            with create_autocast(device):
                for layer in layers:
                    hidden = layer(hidden, mask[:, None, None])
            return head((hidden.float() * mask[..., None]).sum(1) / mask.sum(1)[:, None])[:, 0]

        optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in (layers, head)])
        step_count, candidates = len(train) // BATCH_IMAGES, []
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [1e-4, 1e-3], EPOCHS * step_count + 1, pct_start=0.1, cycle_momentum=False
        )
        for _ in range(EPOCHS):
            rows = image_rows[train][torch.randperm(len(train))]
            if not is_loss_by_image:
                rows = rows.flatten()[torch.randperm(rows.numel())].view_as(rows)
            layers.train()
            for batch in rows.split(BATCH_IMAGES)[:step_count]:
                compute_loss(compute_logits(batch.flatten()).view_as(batch), batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            layers.eval()
            with torch.no_grad():
                batches = torch.arange(len(states), device=device).split(4096)
                candidates.append(torch.cat(list(map(compute_logits, batches))))
        rows = image_rows[validation]
        best = min(candidates, key=lambda logits: compute_loss(logits[rows], rows).item())
        return best.sigmoid().cpu().numpy()

    return corpus.predict_out_of_fold(fit_and_predict)


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the coco-complexity directory")
    parser.add_argument("work", type=Path, help="a directory for embeddings and predictions")
    return parser


def main(arguments):
    corpus, work = Corpus(arguments.data), arguments.work
    work.mkdir(parents=True, exist_ok=True)
    embeddings = get_or_compute(
        work / "siglip.npy",
        lambda: EmbeddingProbe.from_pretrained(SIGLIP, "auto").embedder.embed_captions(
            corpus.texts
        ),
    )
    words = run_bag_of_words(corpus)
    bert = get_or_compute(work / "bert.npy", lambda: run_bert(corpus, BERT, False))
    by_image = get_or_compute(work / "bert-by-image.npy", lambda: run_bert(corpus, BERT, True))
    probe = run_probe(corpus, embeddings, True)
    for name, predictions in {
        "bag of words": words,
        "BERT": bert,
        "BERT, loss by image": by_image,
        "BERT and words": (bert + words) / 2,
        "SigLIP": probe,
        "SigLIP and words": (probe + words) / 2,
        "SigLIP, regression": run_probe(corpus, embeddings, False),
    }.items():
        corpus.print_scores(name, predictions)
    for fraction in TRAINING_FRACTIONS:
        predictions = run_probe(corpus, embeddings, False, fraction)
        corpus.print_scores(f"SigLIP, regression, {fraction} of the images", predictions)


if __name__ == "__main__":
    main(build_parser().parse_args())
