"""Models of images, from the folder to the reply, against transformers' pipelines."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from tokenizers import pre_tokenizers

import opserve
from tests.models.references import TEXTS, assert_matches
from tests.support.images import picture, saved, write_clip
from tests.support.models import WORDS, change, write_files

pytestmark = pytest.mark.model

PHOTO = Path(get_sample_data("grace_hopper.jpg", asfileobj=False))
SIGLIP = "google/siglip-base-patch16-224"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
VISION = SIZES | {"image_size": 24, "patch_size": 8}
SQUARE = {"height": 24, "width": 24}
PICTURES = [picture(0), picture(1, (30, 83)), picture(2, (9, 7))]
LABELS = ["a cat", "Two dogs, running!", "an admiral in uniform", "東京"]


def save_random(folder, head, config, processor):
    torch.manual_seed(0)
    model = getattr(transformers, head)(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    write_files(folder, {"preprocessor_config.json": processor})
    return model


def serve(client, source, precision=None, task=None):
    client.register("images", opserve.from_pretrained(source, task=task), precision=precision, force=True)
    return "images"


def assert_same_labels(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert [x["label"] for x in found] == [x["label"] for x in expected]
        np.testing.assert_allclose([x["score"] for x in found], [x["score"] for x in expected], rtol=2e-3, atol=1e-7)


def pooled(source, images):
    return np.concatenate(transformers.pipeline("image-feature-extraction", str(source))(images, pool=True))


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


VIT, CROPPING = {"image_processor_type": "ViTImageProcessor", "size": SQUARE}, {"size": 28, "crop_size": 24}
BIT, CLIP = ({"image_processor_type": f"{name}ImageProcessor"} | CROPPING for name in ("Bit", "CLIP"))
SIGLIPS = {"image_processor_type": "SiglipImageProcessor", "size": SQUARE}
NARROW = {"image_size": [16, 40], "patch_size": [4, 8], "pooler_act": "gelu"}


@pytest.mark.parametrize(
    ("head", "config", "processor"),
    [
        ("ViTModel", transformers.ViTConfig(**VISION, qkv_bias=False), VIT),
        ("ViTModel", transformers.ViTConfig(**VISION | NARROW), VIT | {"size": {"height": 16, "width": 40}}),
        ("Dinov2Model", transformers.Dinov2Config(**VISION), BIT),
        ("Dinov2Model", transformers.Dinov2Config(**VISION | {"image_size": 56}, use_swiglu_ffn=True), BIT),
        ("Dinov2Model", transformers.Dinov2Config(**VISION), BIT | {"crop_size": {"height": 43, "width": 17}}),
        ("CLIPVisionModel", transformers.CLIPVisionConfig(**VISION), CLIP),
        ("SiglipVisionModel", transformers.SiglipVisionConfig(**VISION | {"patch_size": 7}), SIGLIPS),
    ],
)
def test_an_embedding_is_the_pooled_output(client, tmp_path, head, config, processor):
    save_random(tmp_path, head, config, processor)
    assert_matches(client.embed(serve(client, tmp_path), PICTURES), pooled(tmp_path, PICTURES))


@pytest.mark.parametrize(
    ("head", "config", "processor"),
    [
        ("ViT", transformers.ViTConfig(**VISION, num_labels=5, problem_type="multi_label_classification"), VIT),
        ("ViT", transformers.ViTConfig(**VISION, num_labels=1), VIT),
        ("Dinov2", transformers.Dinov2Config(**VISION, num_labels=5), BIT),
        ("CLIP", transformers.CLIPConfig(vision_config=VISION, num_labels=5), CLIP),
        ("Siglip", transformers.SiglipConfig(vision_config=VISION, num_labels=5), SIGLIPS),
    ],
)
def test_labels_are_the_pipelines(client, tmp_path, head, config, processor):
    save_random(tmp_path, f"{head}ForImageClassification", config, processor)
    expected = transformers.pipeline("image-classification", str(tmp_path))(PICTURES)
    assert_same_labels(client.classify(serve(client, tmp_path), PICTURES), expected)


@pytest.mark.parametrize(
    "processor",
    [
        {"size": 24, "feature_extractor_type": "ViTFeatureExtractor"},
        {"size": 24, "resample": 0, "do_normalize": False},
        {"size": [24, 24], "resample": 1, "image_mean": 0.3, "image_std": [0.2, 0.4, 0.6]},
        {"size": 24, "resample": 4, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60.0},
        {"size": 24, "resample": 5, "rescale_factor": 0.002},
        {"feature_extractor_type": "CLIPFeatureExtractor"} | CROPPING,
        {"image_processor_type": "CLIPImageProcessorFast", "size": {"shortest_edge": 19}, "crop_size": SQUARE},
        {"image_processor_type": "DeiTImageProcessor", "size": 31, "crop_size": 24},
        BIT | {"do_resize": False},
    ],
)
def test_preprocessing_follows_the_folder_whichever_way_up_a_photo_is(client, tmp_path, processor):
    save_random(tmp_path, "ViTModel", transformers.ViTConfig(**VISION), processor)
    exifs = [Image.Exif() for _ in range(8)]
    for orientation, exif in enumerate(exifs, 1):
        exif[0x0112] = orientation
    files = [saved(picture(at, (100, 48 + at)), "JPEG", exif=exif) for at, exif in enumerate(exifs)]
    files += map(saved, PICTURES)
    expected = pooled(tmp_path, [Image.open(io.BytesIO(file)) for file in files])
    assert_matches(client.embed(serve(client, tmp_path), files), expected)


def clips_vocabulary():
    """Bytes, each also as the end of a word, and merges that spell WORDS."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    spelled = [[*word[:-1], f"{word[-1]}</w>"] for word in WORDS]
    merges = list(dict.fromkeys(("".join(x[:end]), x[end]) for x in spelled for end in range(1, len(x))))
    tokens = [*letters, *(f"{x}</w>" for x in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}, merges


@pytest.mark.parametrize("saved_by", ["transformers 5", "an early release", "sentence-transformers"])
def test_clip_embeds_both_and_scores_labels(client, tmp_path, saved_by):
    (vocabulary, merges), folder = clips_vocabulary(), tmp_path / "0_CLIPModel"
    is_early = saved_by != "transformers 5"
    text = SIZES | {"vocab_size": len(vocabulary), "eos_token_id": 2 if is_early else len(vocabulary) - 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=20)
    model, tokenizer = save_random(folder, "CLIPModel", config, CLIP), transformers.CLIPTokenizer(vocabulary, merges)
    processor = transformers.CLIPProcessor(transformers.AutoImageProcessor.from_pretrained(folder), tokenizer)
    if is_early:
        write_files(
            folder, {"vocab.json": vocabulary, "merges.txt": "#version: 0.2\n" + "\n".join(map(" ".join, merges))}
        )
        change(folder, "config.json", text_config_dict=text, text_config={"num_hidden_layers": 9})
    else:
        (folder / "preprocessor_config.json").unlink()
        processor.save_pretrained(folder)
    module = {"idx": 0, "name": "0", "path": folder.name, "type": "sentence_transformers.models.CLIPModel"}
    write_files(tmp_path, {"modules.json": [module]})
    name = serve(client, tmp_path if saved_by == "sentence-transformers" else folder)

    assert client.tokenize(name, TEXTS) == tokenizer(TEXTS).input_ids
    inputs = processor(text=TEXTS, images=PICTURES, padding=True, truncation=True, max_length=77, return_tensors="pt")
    with torch.no_grad():
        images, texts = model.get_image_features(inputs.pop("pixel_values")), model.get_text_features(**inputs)
    expected = torch.cat([texts.pooler_output[:3], images.pooler_output, texts.pooler_output[3:]])
    assert_matches(client.embed(name, [*TEXTS[:3], *PICTURES, *TEXTS[3:]], truncate=True), expected)
    zero_shot = transformers.pipeline("zero-shot-image-classification", str(folder))
    for options in {}, {"hypothesis_template": "{} in the rain"}:
        found = client.classify(name, PICTURES, candidate_labels=LABELS, **options)
        assert_same_labels(found, zero_shot(PICTURES, candidate_labels=LABELS, **options))


@pytest.mark.parametrize("inputs", [["input_ids"], ["input_ids", "attention_mask"]])
def test_siglip_attends_to_its_padding_unless_its_tokenizer_gives_a_mask(client, tmp_path, inputs):
    tokens = json.loads((write_clip(tmp_path, "siglip") / "config.json").read_text())["text_config"]["vocab_size"]
    config = transformers.SiglipConfig(text_config=SIZES | {"vocab_size": tokens}, vision_config=VISION)
    save_random(tmp_path, "SiglipModel", config, SIGLIPS)
    change(tmp_path, "tokenizer_config.json", model_input_names=inputs)
    expected = transformers.pipeline("zero-shot-image-classification", str(tmp_path))(PICTURES, LABELS)
    assert_same_labels(client.classify(serve(client, tmp_path), PICTURES, candidate_labels=LABELS), expected)


def test_siglip_as_published(client):
    zero_shot = transformers.pipeline("zero-shot-image-classification", SIGLIP)
    name = serve(client, f"hf://{SIGLIP}")
    texts = [*(text for text in TEXTS if "\x00" not in text), " - it's 5 o'clock,  (A.M.) \u00a0ﬁne_ "]
    assert client.tokenize(name, texts) == zero_shot.tokenizer(texts).input_ids
    found = client.classify(name, PHOTO, candidate_labels=LABELS)
    assert_same_labels([found], [zero_shot(str(PHOTO), LABELS)])
    assert found[0]["label"] == "an admiral in uniform"


def test_vit_as_published(client):
    source = "google/vit-base-patch16-224"
    expected = transformers.pipeline("image-classification", source)(str(PHOTO))
    assert_same_labels([client.classify(serve(client, f"hf://{source}"), PHOTO, top_k=5)], [expected])
    exact, rounded = (client.embed(serve(client, f"hf://{source}", each, "embed"), PHOTO) for each in (None, "int8"))
    assert cosines(rounded, exact) > 0.9995  # which it would miss by far if its patches were rounded


def test_dinov2_as_published_in_each_precision(client):
    source, photos = (
        "facebook/dinov2-small",
        [PHOTO.read_bytes(), saved(Image.open(PHOTO).resize((2048, 2400)), "JPEG")],
    )
    expected = pooled(source, [Image.open(io.BytesIO(photo)) for photo in photos])
    assert_matches(client.embed(serve(client, f"hf://{source}"), photos), expected)
    for precision, least in {"int16": 0.99999, "int8": 0.999, "int4": 0.94}.items():
        assert cosines(client.embed(serve(client, f"hf://{source}", precision), photos), expected).min() > least
