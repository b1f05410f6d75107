"""Tiny random models of each pretrained architecture, and a Hub cache that holds them."""

import json

import torch
import transformers
from support import create_tiny_gpt2, create_tiny_transformer, save_tiny_encoder
from tiny_vlms import save_tiny_vlm
from tokenizers import (
    BertWordPieceTokenizer,
    ByteLevelBPETokenizer,
    Tokenizer,
    models,
    pre_tokenizers,
)
from transformers import VisionEncoderDecoderModel

SPECIAL_TOKENS = [
    "<|im_start|>",
    "<fake_token_around_image>",
    "<global-img>",
    "<image>",
    "<end_of_utterance>",
]
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def save_checkpoint(directory, shards="1GB", **config):
    decoder = create_tiny_gpt2(
        directory, ["a red card", "a blue dog"] * 2, add_cross_attention=True, **config
    )
    for weight in decoder.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model = VisionEncoderDecoderModel(
        encoder=create_tiny_transformer("vit"), decoder=decoder
    ).eval()
    model.generation_config.decoder_start_token_id = 7
    model.save_pretrained(directory, max_shard_size=shards)
    processor = {"image_mean": MEAN, "image_std": STD, "size": 48}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def save_tiny_smolvlm(directory):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        ["User: what is it? Assistant: a red card"] * 2, 300, show_progress=False
    )
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text = {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 500.0}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8},
        text_config=sizes
        | text
        | {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size()},
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    reference_model = transformers.Idefics3ForConditionalGeneration(config).eval()
    for weight in reference_model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    reference_model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3}))
    return reference_model, tokenizer


def format_smolvlm_chat(prompt):
    """Return the text of a chat with one image of the tiny model's four tokens."""
    image = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
    return f"<|im_start|>User:{image}{prompt}<end_of_utterance>\nAssistant:"


def save_tiny_bert(directory, text, width=64):
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator([text] * 3, 200)
    tokenizer = transformers.BertTokenizer(vocab=tokenizer.get_vocab())
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    transformers.BertModel(config).save_pretrained(directory)
    return directory


def create_snapshot_directory(hub, name, kind="model"):
    """Create the directory in which huggingface_hub would cache the repository `name`."""
    repository, revision = hub / f"{kind}s--{name.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    (directory := repository / "snapshots" / revision).mkdir(parents=True)
    return directory


def populate_hub_cache(hub, captions):
    siglip = save_tiny_encoder(
        create_snapshot_directory(hub, "google/siglip2-base-patch16-224"), "siglip"
    )
    vocabulary = [
        "<pad>",
        "<unk>",
        *sorted({word for caption in captions for word in caption.lower().split()}),
    ]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(vocabulary, range(50), strict=False)), "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(siglip / "tokenizer.json"))
    (siglip / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    save_tiny_encoder(create_snapshot_directory(hub, "google/vit-base-patch16-224"), "vit")
    gpt2 = create_snapshot_directory(hub, "openai-community/gpt2")
    create_tiny_gpt2(gpt2, captions).save_pretrained(gpt2)
    save_tiny_smolvlm(create_snapshot_directory(hub, "HuggingFaceTB/SmolVLM-256M-Instruct"))
    save_tiny_vlm(create_snapshot_directory(hub, "Qwen/Qwen3-VL-2B-Instruct"), "qwen2_vl")
    save_tiny_bert(
        create_snapshot_directory(hub, "google-bert/bert-base-uncased"), " ".join(captions)
    )
    return hub
