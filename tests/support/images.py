"""Tiny models of images with random weights, written with no PyTorch, and pictures to send to them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image
from tokenizers import processors

from .models import _Weights, byte_pairs, write_files

LABELS = ["cat", "dog", "bird", "fish"]
SIDE, PATCH, WIDTH, MAX_TOKENS = 24, 8, 32, 16
_SIZES = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 2 * WIDTH}
_VISION = _SIZES | {"image_size": SIDE, "patch_size": PATCH}
_PATCHES = (SIDE // PATCH) ** 2


def _add_layers(weights, layers, norms, attention, dense):
    for layer in (f"{layers}.{index}" for index in range(_SIZES["num_hidden_layers"])):
        for name in norms:
            weights.norm(f"{layer}.{name}", WIDTH)
        for name in attention:
            weights.linear(f"{layer}.{name}", WIDTH, WIDTH)
        weights.linear(f"{layer}.{dense[0]}", 2 * WIDTH, WIDTH)
        weights.linear(f"{layer}.{dense[1]}", WIDTH, 2 * WIDTH)


def write_vit(folder, task="classify", *, seed=0, **processor):
    """It squeezes an image to SIDE by SIDE, unless these settings of its processor say otherwise."""
    weights, body = _Weights(seed, "float32"), "vit." if task == "classify" else ""
    weights.add(f"{body}embeddings.cls_token", 1, 1, WIDTH)
    weights.add(f"{body}embeddings.position_embeddings", 1, 1 + _PATCHES, WIDTH)
    weights.add(f"{body}embeddings.patch_embeddings.projection.weight", WIDTH, 3, PATCH, PATCH)
    weights.add(f"{body}embeddings.patch_embeddings.projection.bias", WIDTH)
    attention = [f"attention.{x}" for x in ("attention.query", "attention.key", "attention.value", "output.dense")]
    norms, dense = ("layernorm_before", "layernorm_after"), ("intermediate.dense", "output.dense")
    _add_layers(weights, f"{body}encoder.layer", norms, attention, dense)
    weights.norm(f"{body}layernorm", WIDTH)
    config = _VISION | {"model_type": "vit", "architectures": ["ViTModel"]}
    if task == "classify":
        weights.linear("classifier", len(LABELS), WIDTH)
        config |= {"architectures": ["ViTForImageClassification"], "id2label": dict(enumerate(LABELS))}
    files = {"config.json": config, "preprocessor_config.json": {"size": SIDE} | processor}
    return write_files(folder, files | {"model.safetensors": weights})


def write_clip(folder, family="clip", *, seed=0):
    """A CLIP, which crops, or with the family "siglip" a SigLIP, which fills each text up to MAX_TOKENS."""
    weights, is_clip, tokenizer = _Weights(seed, "float32"), family == "clip", byte_pairs(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    attention = [f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")]
    for tower in "text_model", "vision_model":
        _add_layers(
            weights, f"{tower}.encoder.layers", ("layer_norm1", "layer_norm2"), attention, ("mlp.fc1", "mlp.fc2")
        )
    weights.add("text_model.embeddings.token_embedding.weight", tokenizer.get_vocab_size(), WIDTH, deviation=1)
    weights.add("text_model.embeddings.position_embedding.weight", MAX_TOKENS, WIDTH)
    weights.add("vision_model.embeddings.position_embedding.weight", is_clip + _PATCHES, WIDTH)
    weights.add("vision_model.embeddings.patch_embedding.weight", WIDTH, 3, PATCH, PATCH)
    weights.norm("text_model.final_layer_norm", WIDTH)
    weights.norm("vision_model.post_layernorm", WIDTH)
    weights.add("logit_scale", 1, mean=2)
    if is_clip:
        weights.add("vision_model.embeddings.class_embedding", WIDTH)
        weights.norm("vision_model.pre_layrnorm", WIDTH)
        for name in "text_projection", "visual_projection":
            weights.linear(name, WIDTH, WIDTH, bias=False)
    else:
        head = "vision_model.head"
        weights.add("logit_bias", 1, mean=-1)
        weights.add(f"{head}.probe", 1, 1, WIDTH)
        weights.add(f"{head}.attention.in_proj_weight", 3 * WIDTH, WIDTH)
        weights.add(f"{head}.attention.in_proj_bias", 3 * WIDTH)
        weights.norm(f"{head}.layernorm", WIDTH)
        for name in "text_model.head", f"{head}.attention.out_proj", f"{head}.mlp.fc1", f"{head}.mlp.fc2":
            weights.linear(name, WIDTH, WIDTH)
    text = _SIZES | {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": MAX_TOKENS}
    special = {"eos_token": "</s>", "pad_token": "</s>", "model_input_names": ["input_ids"]}
    files = {
        "config.json": {"model_type": family, "text_config": text, "vision_config": _VISION},
        "preprocessor_config.json": {"size": SIDE, "crop_size": SIDE} if is_clip else {"size": [SIDE, SIDE]},
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": special | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    return write_files(folder, files | {"model.safetensors": weights})


def picture(seed=0, size=(61, 47)):
    """Patches of colour with some grain, and no symmetry."""
    random = np.random.default_rng(seed)
    smooth = np.asarray(Image.fromarray(random.integers(20, 236, (5, 6, 3), np.uint8)).resize(size), int)
    return Image.fromarray((smooth + random.integers(-20, 20, smooth.shape)).clip(0, 255).astype(np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def as_input(data):
    """A file's bytes, as an item of a JSON body."""
    return {"image": f"data:image/png;base64,{base64.b64encode(data).decode()}"}


def blank_png(width, height):
    """It claims this size, and holds a hundred rows of it."""
    header, rows = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), bytes((1 + -(-width // 8)) * min(height, 100))
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def good_files(count):
    """Of several formats and sizes. The SDK takes each where it takes a text."""
    formats = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
    return [saved(picture(at, (20 + 7 * at, 90 - at % 50)), formats[at % len(formats)]) for at in range(count)]


def bad_files():
    """Each with the status that refuses it."""
    whole = saved(picture(), "JPEG")
    return [(b"", 422), (b"not an image", 422), (whole[: len(whole) // 2], 422), (blank_png(40_000, 40_000), 413)]
