"""Generated JPEG files and captions, and checkpoints with random weights, for `gpu.py`."""

import functools
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

NEW_TOKEN_COUNT = 16
PROMPT = "Write a one-sentence caption for this image."
PHOTO_SIZE = (500, 375)  # as in Flickr8k
IMAGE_TOKEN, END_TOKEN = "<image>", "<end_of_utterance>"
CHAT_TOKENS = ["<|im_start|>", "<fake_token_around_image>", "<global-img>", IMAGE_TOKEN, END_TOKEN]

_SYLLABLES = ["".join(pair) for pair in itertools.product("bdklmnrstv", "aeiou")]
_WORDS = ["".join(parts) for parts in itertools.product(_SYLLABLES, repeat=3)][::15]
_TINY_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TINY_VISION = _TINY_LAYERS | {"num_attention_heads": 2, "image_size": 64}


def write_photos(directory, count):
    """Each is a smooth color field with noise, and has about a photo's file size."""
    noise = np.random.default_rng(0).normal(0, 10, (*PHOTO_SIZE[::-1], 3)).astype(np.int16)

    def write_photo(index):
        coarse = np.random.default_rng(index).integers(256, size=(9, 12, 3), dtype=np.uint8)
        field = Image.fromarray(coarse).resize(PHOTO_SIZE, Image.Resampling.BICUBIC)
        pixels = (np.asarray(field) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index:05}.jpg", quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_photo, range(count)))


@functools.cache
def create_captions(count):
    """Captions of 8 to 14 words, drawn from about 8,000 by Zipf's law."""
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, len(_WORDS) + 1)
    rows = rng.choice(_WORDS, (count, 14), p=weights / weights.sum())
    return [" ".join(dict.fromkeys(row[: rng.integers(8, 15)])) + "." for row in rows]


def save_tokenizer(directory, vocab_size, special_tokens):
    """Train a byte-level BPE, and pad it to `vocab_size`. The special tokens come last."""
    from tokenizers import ByteLevelBPETokenizer

    trained, word_count = ByteLevelBPETokenizer(), vocab_size - len(special_tokens)
    texts = [*create_captions(5000), *[f"User:{PROMPT}\nAssistant:"] * 100]
    trained.train_from_iterator(texts, word_count, min_frequency=1, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    vocab = model["vocab"] | {f"Ġw{i}": i for i in range(len(model["vocab"]), word_count)}
    tokenizer = ByteLevelBPETokenizer(vocab, list(map(tuple, model["merges"])))
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(directory / "tokenizer.json"))
    return tokenizer


def save_checkpoint(model, directory):
    model.save_pretrained(directory)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))


def write_vit_gpt2(directory, is_tiny):
    """ViT-B/16 and GPT-2. The number of positions ends every caption at `NEW_TOKEN_COUNT`."""
    import transformers

    vocab_size = 400 if is_tiny else 50257
    save_tokenizer(directory, vocab_size, ["<|endoftext|>"])
    token_ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], vocab_size - 1)
    decoder = transformers.GPT2Config(
        vocab_size=vocab_size,
        n_positions=NEW_TOKEN_COUNT,
        add_cross_attention=True,
        **token_ids | ({"n_embd": 32, "n_layer": 2, "n_head": 2} if is_tiny else {}),
    )
    model = transformers.VisionEncoderDecoderModel(
        encoder=transformers.ViTModel(transformers.ViTConfig(**_TINY_VISION if is_tiny else {})),
        decoder=transformers.GPT2LMHeadModel(decoder),
    )
    model.generation_config.update(**token_ids, decoder_start_token_id=vocab_size - 1)
    save_checkpoint(model, directory)


def write_smolvlm(directory, is_tiny):
    """SmolVLM-256M."""
    import transformers

    vocab_size = 400 if is_tiny else 49280
    tokenizer = save_tokenizer(directory, vocab_size, CHAT_TOKENS)
    vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    vision |= {"intermediate_size": 3072, "num_hidden_layers": 12}
    text = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    text |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": vocab_size}
    if is_tiny:
        vision, text = vision | _TINY_VISION, text | _TINY_LAYERS | {"hidden_size": 36}
    config = transformers.Idefics3Config(
        vision_config=vision,
        text_config=text | {"model_type": "llama"},
        scale_factor=4,
        image_token_id=tokenizer.token_to_id(IMAGE_TOKEN),
        pad_token_id=0,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    model.generation_config.eos_token_id = tokenizer.token_to_id(END_TOKEN)
    save_checkpoint(model, directory)


def write_siglip(directory, is_tiny):
    """SigLIP base. Only the rows of its embedding table that are used affect the time."""
    import transformers

    save_tokenizer(directory, vocab_size := 400 if is_tiny else 32000, ["<pad>"])
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    text = _TINY_LAYERS | {"num_attention_heads": 2} if is_tiny else {}
    config = transformers.SiglipConfig(
        text_config=text | {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=_TINY_VISION if is_tiny else {},
    )
    save_checkpoint(transformers.SiglipModel(config), directory)


CHECKPOINT_WRITERS = {"vit-gpt2": write_vit_gpt2, "smolvlm": write_smolvlm, "siglip": write_siglip}
