"""Tiny random image-text-to-text checkpoints, each saved with its processor."""

import functools
import json

import torch
import transformers
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %} {{ part.text }}{% endif %}"
    "{% endfor %}<turn>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
BOS, PAD, EOS, END_OF_TURN, IMAGE, IMAGE_START, IMAGE_END, VIDEO = range(8)

_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<turn>", "<image>", "<boi>", "<eoi>", "<video>"]
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_VISION = _SIZES | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_IMAGE_SIZE = {"height": 32, "width": 32}


def create_tokenizer():
    tokenizer = ByteLevelBPETokenizer()
    text = "user: assistant: a red card, a blue card, a green card"
    tokenizer.train_from_iterator(
        [text] * 2, 300, show_progress=False, special_tokens=_SPECIAL_TOKENS
    )
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer._tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        extra_special_tokens={"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
    )


def _create_qwen(tokenizer, text):
    """Decoder-only, with multimodal rotary positions and a token count that varies by image."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 8}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=IMAGE_START,
    )
    image_processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=8, size={"shortest_edge": 32**2, "longest_edge": 96**2}
    )
    return config, image_processor, "Qwen2VLProcessor", {}, "<boi><image><eoi>"


def _create_gemma(tokenizer, text):
    """Decoder-only, with bidirectional attention within the image and a sliding window."""
    layers = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text | layers | {"head_dim": 16},
        vision_config=_VISION,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=IMAGE_START,
        eoi_token_index=IMAGE_END,
    )
    image_processor = transformers.Gemma3ImageProcessorPil(size=_IMAGE_SIZE)
    return config, image_processor, "Gemma3Processor", {"image_seq_length": 4}, "<boi>"


def _create_florence(tokenizer, text):
    """An encoder-decoder, whose first generated token is forced."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    bart = {f"{part}_{key}": sizes[key] for part in ("encoder", "decoder") for key in sizes}
    stage = {"depths": 1, "patch_size": 7, "patch_stride": 8, "patch_padding": 3, "embed_dim": 32}
    stage |= {"patch_prenorm": False, "num_heads": 2, "num_groups": 2}
    config = transformers.Florence2Config(
        text_config=bart | {"model_type": "bart", "d_model": 32, "vocab_size": len(tokenizer)},
        vision_config={key: [stage[key]] for key in stage}
        | {"projection_dim": 32, "window_size": 4},
        image_token_id=IMAGE,
    )
    image_processor = transformers.CLIPImageProcessorPil(
        size=_IMAGE_SIZE, do_center_crop=False, image_seq_length=17
    )
    return config, image_processor, "Florence2Processor", {}, None


def _create_blip(tokenizer, text):
    """A text decoder with cross-attention, which takes no prompt and has its own `generate`."""
    config = transformers.BlipConfig(
        text_config=text | {"sep_token_id": EOS, "max_position_embeddings": 40},
        vision_config=_VISION,
    )
    return config, transformers.BlipImageProcessorPil(size=_IMAGE_SIZE), "BlipProcessor", {}, None


ARCHITECTURES = {
    "qwen2_vl": _create_qwen,
    "gemma3": _create_gemma,
    "florence2": _create_florence,
    "blip": _create_blip,
}


def save_tiny_vlm(directory, architecture):
    """Save a checkpoint in the layout of the hub's, and return the transformers model."""
    tokenizer = create_tokenizer()
    text = _SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"vocab_size": len(tokenizer), "bos_token_id": BOS, "pad_token_id": PAD}
    config, image_processor, processor_class, settings, image_text = ARCHITECTURES[architecture](
        tokenizer, text | {"eos_token_id": EOS}
    )
    # With tied embeddings, a random model only repeats its input token.
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in network.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    if image_text:
        network.generation_config.eos_token_id = [EOS, END_OF_TURN]
    if architecture == "florence2":
        network.generation_config.update(forced_bos_token_id=BOS, forced_eos_token_id=None)
    for part in (network, tokenizer, image_processor):
        part.save_pretrained(directory)
    settings |= {"processor_class": processor_class}
    (directory / "processor_config.json").write_text(json.dumps(settings))
    if image_text:
        (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("IMAGE", image_text))
    return network


@functools.cache
def _load_pretrained(auto_class, directory):
    return auto_class.from_pretrained(directory)


def create_reference_inputs(directory, image_path, prompt):
    """Return one image's model inputs, as transformers' manual builds them, and the tokenizer."""
    image, tokenizer = (
        Image.open(image_path),
        _load_pretrained(transformers.AutoTokenizer, directory),
    )
    model_type = json.loads((directory / "config.json").read_text())["model_type"]
    chat_prompt = prompt or "Write a one-sentence caption for this image."
    if model_type == "qwen2_vl":  # whose processor cannot be loaded without torchvision
        image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(directory)
        inputs = image_processor(image, return_tensors="pt")
        placeholders = "<image>" * (inputs.image_grid_thw.prod().item() // 4)
        text = f"<s>user:<boi>{placeholders}<eoi> {chat_prompt}<turn>\nassistant:"
        inputs |= tokenizer(text, return_tensors="pt")
        return inputs | {"mm_token_type_ids": (inputs["input_ids"] == IMAGE).long()}, tokenizer
    processor = _load_pretrained(transformers.AutoProcessor, directory)
    if model_type == "gemma3":
        content = [{"type": "image", "image": image}, {"type": "text", "text": chat_prompt}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        messages = [{"role": "user", "content": content}]
        return processor.apply_chat_template(messages, return_tensors="pt", **options), tokenizer
    text = prompt or ("<CAPTION>" if model_type == "florence2" else None)
    return processor(images=image, text=text, return_tensors="pt"), tokenizer
