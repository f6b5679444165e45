"""A tiny Whisper with random weights, which says nonsense."""

from .models import _Weights, byte_pairs, write_files

LANGUAGES = ["en", "de", "fr", "ja"]
_CONTROLS = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]


def whisper_tokenizer():
    tokenizer = byte_pairs([])
    tokenizer.add_special_tokens([f"<|{x}|>" for x in ["endoftext", "startoftranscript", *LANGUAGES, *_CONTROLS]])
    return tokenizer


def write_whisper(folder, *, seed=0, width=32, layers=2, max_tokens=48, bins=80, generation=None, **options):
    """`generation` goes into generation_config.json, and any other option into config.json."""
    tokenizer, weights = whisper_tokenizer(), _Weights(seed, "float32")
    vocabulary = tokenizer.get_vocab_size() + 1501

    def ids(*names):
        return [tokenizer.token_to_id(f"<|{name}|>") for name in names]

    def block(layer, *attentions):
        for attention in attentions:
            for part in ("q", "k", "v", "out"):
                weights.linear(f"{layer}.{attention}.{part}_proj", width, width, bias=part != "k", gain=2)
            weights.norm(f"{layer}.{attention}_layer_norm", width)
        weights.linear(f"{layer}.fc1", 2 * width, width)
        weights.linear(f"{layer}.fc2", width, 2 * width)
        weights.norm(f"{layer}.final_layer_norm", width)

    for layer, channels in ("model.encoder.conv1", bins), ("model.encoder.conv2", width):
        weights.add(f"{layer}.weight", width, channels, 3, deviation=channels**-0.5)
        weights.add(f"{layer}.bias", width)
    weights.add("model.encoder.embed_positions.weight", 1500, width, deviation=0.5)
    block("model.encoder.layers.0", "self_attn")
    weights.norm("model.encoder.layer_norm", width)
    weights.add("model.decoder.embed_tokens.weight", vocabulary, width, deviation=0.5)
    weights["model.decoder.embed_tokens.weight"][-1501:] *= 0.6  # or their sum would always beat any word
    weights.add("model.decoder.embed_positions.weight", max_tokens, width, deviation=2)
    for index in range(layers):
        block(f"model.decoder.layers.{index}", "self_attn", "encoder_attn")
    weights.norm("model.decoder.layer_norm", width)
    weights["model.decoder.layer_norm.weight"] *= 6  # so sure of its words that they are not taken for noise

    end, start, no_timestamps, previous = ids("endoftext", "startoftranscript", "notimestamps", "startofprev")
    tokens = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    config = {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "vocab_size": vocabulary,
        "num_mel_bins": bins,
        "d_model": width,
        "encoder_layers": 1,
        "num_hidden_layers": 1,
        "decoder_layers": layers,
        "max_target_positions": max_tokens,
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 2 * width),
    }
    defaults = {
        "is_multilingual": True,
        "alignment_heads": [[0, 1], [layers - 1, 0]],
        "lang_to_id": {f"<|{code}|>": ids(code)[0] for code in LANGUAGES},
        "task_to_id": dict(zip(_CONTROLS[:2], ids(*_CONTROLS[:2]), strict=True)),
        "no_timestamps_token_id": no_timestamps,
        "prev_sot_token_id": previous,
        "max_initial_timestamp_index": 50,
        "suppress_tokens": [1, 2, start, *ids(*LANGUAGES, *_CONTROLS[:-1])],
        "begin_suppress_tokens": [tokenizer.token_to_id("Ġ"), end],
    }
    files = {
        "config.json": config | tokens | options,
        "generation_config.json": tokens | defaults | (generation or {}),
        "preprocessor_config.json": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": bins},
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"tokenizer_class": "WhisperTokenizer"},
        "model.safetensors": dict(weights),
    }
    return write_files(folder, files)
