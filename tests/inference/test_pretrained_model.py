"""Zero-shot captioning with SmolVLM, with transformers as the reference implementation."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from skip_policy import skip_when_offline
from support import read_directory_contents, write_random_image
from tiny_models import SPECIAL_TOKENS, format_smolvlm_chat

import cutline
from cutline import CutlineError
from cutline.data.images import load_square_pixels
from cutline.inference.alt_text import MAX_ALT_TEXT_LENGTH, format_alt_text
from cutline.inference.model import ImageWithColumns
from cutline.inference.pretrained_model import DEFAULT_MODEL, SmolVlmCheckpoint
from cutline.utils.hub import resolve_checkpoint_directory

PROCESSOR_FILES = (
    "chat_template.json",
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    return [write_random_image(directory / f"{seed}.jpg", seed) for seed in range(8)]


@pytest.mark.parametrize("beams", [1, 3])
def test_captions_match_transformers(tiny_smolvlm, images, beams):
    directory, hf_model, tokenizer = tiny_smolvlm
    chat = format_smolvlm_chat("what is it?")
    ids, expected = torch.tensor([tokenizer.encode(chat).ids]), []
    for image in images:
        pixels = torch.from_numpy(load_square_pixels(image, 32) / np.float32(127.5) - 1)
        generated = hf_model.generate(
            input_ids=ids,
            pixel_values=pixels.permute(2, 0, 1)[None, None],
            max_new_tokens=6,
            num_beams=beams,
            eos_token_id=tokenizer.token_to_id(SPECIAL_TOKENS[-1]),
        )
        expected.append(tokenizer.decode(generated[0, ids.shape[1] :].tolist(), True).strip())
    model = cutline.load(directory, precision="float", prompt="what is it?", max_tokens=6)
    assert model.caption(images, beams=beams) == expected
    assert len(set(expected)) > 3


def test_int8_approximates_float_for_any_prompt_length(tiny_smolvlm, images):
    for prompt in ("it?", "what is it? <end_of_utterance> a red card"):
        float_captions, int8_captions = (
            cutline.load(
                tiny_smolvlm[0], device="cpu", precision=precision, prompt=prompt, max_tokens=2
            ).caption(images)
            for precision in ("float", "int8")
        )
        assert sum(map(str.__eq__, float_captions, int8_captions)) >= 6


def test_prompt_ids_match_the_real_processor():
    with skip_when_offline():
        directory = resolve_checkpoint_directory(DEFAULT_MODEL, PROCESSOR_FILES)
    processor = transformers.AutoProcessor.from_pretrained(directory, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "Décris-la."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    [expected] = processor(text=text, images=[np.zeros((64, 48, 3), np.uint8)])["input_ids"]
    checkpoint = SmolVlmCheckpoint.from_directory(directory)
    prompt = checkpoint.encode_prompt("Décris-la.")
    prefix_ids = list(prompt.token_ids.prefix_ids)
    suffix_ids = [*prompt.token_ids.suffix_ids, prompt.boundary_token_ids[0]]
    image_ids = [checkpoint.config["image_token_id"]] * 64
    assert [*prefix_ids, *image_ids, *suffix_ids] == list(expected)


def test_txt_sidecars_are_never_overwritten(model, deck, tmp_path):
    for name in ("a.jpg", "b.jpg", "c.jpg", "c.png"):
        shutil.copy(deck / "card-000.jpg", tmp_path / name)
    (tmp_path / "a.txt").write_text("mine")
    generated = cutline.caption(tmp_path, model, txt=True).captions
    assert [row.file_name for row in generated[:2]] == ["b.jpg", "c.jpg"]
    before, generated_captions = read_directory_contents(tmp_path), (generated[0].caption,)
    captions = [sample.captions for sample in cutline.read_dataset(tmp_path).items]
    assert captions == [("mine",), generated_captions, generated_captions, generated_captions]
    assert cutline.caption(tmp_path, model, txt=True, overwrite=True).count == 0
    assert read_directory_contents(tmp_path) == before
    with pytest.raises(CutlineError, match="Only a pretrained vision-language model takes prompt"):
        cutline.caption(tmp_path, model, prompt="Why?")


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("In this image we can see a dog.\n", "A dog."),
        ("The photo shows  two cats.", "Two cats."),
        ("A picture frame on a wall.", "A picture frame on a wall."),
        ("A dog by St. Mary's. " + "It runs " * 20, None),
        ("A red kite flies. " + "It is high " * 12, "A red kite flies."),
        (
            "A very " + "long " * 10 + "dog, with " + "spots " * 20,
            "A very " + "long " * 10 + "dog.",
        ),
        ("犬" * 300, "犬" * 124 + "…"),
    ],
)
def test_alt_text_is_shortened_at_a_sentence_or_clause_boundary(caption, expected):
    alt_text = format_alt_text(caption)
    assert len(alt_text) <= MAX_ALT_TEXT_LENGTH
    assert alt_text == expected if expected else alt_text.startswith("A dog by St. Mary's.")


def test_each_rows_prompt_is_used_within_a_batch(tiny_smolvlm, images):
    def load_model(prompt):
        return cutline.load(tiny_smolvlm[0], precision="float", prompt=prompt, max_tokens=4)

    values = ["red", "a red card", "red", "card"]
    expected = [load_model(f"is it {value}?").caption(images[0]) for value in values]
    model = load_model("is it {kind}?")
    inputs = [ImageWithColumns(images[0], {"kind": value}) for value in values]
    actual = model.caption_batch(inputs, model.create_generation_config(), 1)
    assert (actual, list(model.input_columns)) == (expected, ["kind"])
    confidences = [caption.confidence for caption in expected]
    assert [caption.confidence for caption in actual] == pytest.approx(confidences, rel=1e-4)
    assert len(set(confidences)) == 3
