"""Writes tiny random vision, embedding, reranking and audio models.

Each is built from its library's own classes, so call the model writers on the MLX thread.
"""

import copy
import importlib
import json
from pathlib import Path
from typing import Any

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx
from tokenizers import Tokenizer

from inference.backend.base.arrays import is_float
from inference.backend.probe.capabilities import weights_of
from inference.processing.model_config import GEMMA4_ROPES
from scripts.dev.checkpoints import END, END_TOKEN, Config, write_tokenizer

TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 320}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
DECODER = TEXT | {"rms_norm_eps": 1e-5, "rope_theta": 1000.0, "max_position_embeddings": 512}

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "patch_size": 14}
_TOWER |= {"num_attention_heads": 2, "image_size": 56}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TEXT = DECODER | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_QWEN_IDS = {"vision_start_token_id": 257, "image_token_id": 258, "vision_end_token_id": 259}
_QWEN_IDS |= {"video_token_id": 260}
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_MARKS = {name: f"<|vision_start|><|{name}_pad|><|vision_end|>" for name in ("image", "video")}
_QWEN_PIXELS = {"patch_size": 14, "min_pixels": 56 * 56, "max_pixels": 112 * 112}
_SQUARE = {"size": {"height": 56, "width": 56}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}

# For each model type: its config, its special tokens from id 257 on, the mark that the chat
# template writes for each modality, and its processor's config.
VISION: dict[str, tuple[Config, list[str], dict[str, str], Config]] = {
    "qwen2_5_vl": (
        _QWEN_TEXT | _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [1]}},
        _QWEN_TOKENS,
        _QWEN_MARKS,
        _QWEN_PIXELS,
    ),
    "qwen3_vl": (
        _QWEN_IDS
        | {"text_config": _QWEN_TEXT | {"model_type": "qwen3_vl_text"}}
        | {"vision_config": _QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}},
        _QWEN_TOKENS,
        _QWEN_MARKS,
        _QWEN_PIXELS,
    ),
    "gemma3": (
        {
            "text_config": DECODER
            | {"model_type": "gemma3_text", "mm_tokens_per_image": 16}
            | {"sliding_window": 24, "sliding_window_pattern": 2},
            "vision_config": _TOWER | {"model_type": "siglip_vision_model"},
            "image_token_index": 258,
            "pad_token_id": END_TOKEN,
        },
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        {"image": "<start_of_image>"},
        _SQUARE | {"image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 16},
    ),
    "gemma4": (
        {
            "text_config": DECODER
            | {"model_type": "gemma4_text", "use_bidirectional_attention": "vision"}
            | {"sliding_window": 24, "sliding_window_pattern": 2, "global_head_dim": 16}
            | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}
            | {"num_kv_shared_layers": 0, "rope_parameters": GEMMA4_ROPES},
            "vision_config": _TOWER | {"head_dim": 16, "num_key_value_heads": 2},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
            | {"subsampling_conv_channels": [128, 8], "output_proj_dims": 32},
            "image_token_id": 258,
            "audio_token_id": 261,
            "video_token_id": 263,
        },
        ["<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>", "<|video|>"],
        {name: f"<|{name}|>" for name in ("image", "video", "audio")},
        {"image_processor": {"patch_size": 14, "max_soft_tokens": 12}}
        | {"video_processor": {"patch_size": 14, "num_frames": 4}},
    ),
    "mllama": (
        {
            # As in the real model, the image's token lies past the vocabulary.
            "text_config": DECODER | {"cross_attention_layers": [1, 3], "vocab_size": 258},
            "vision_config": _TOWER
            | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 64},
            "image_token_index": 258,
        },
        ["<|begin_of_text|>", "<|image|>"],
        {"image": "<|image|>"},
        _SQUARE | {"image_processor_type": "MllamaImageProcessor", "max_image_tiles": 4},
    ),
}
_GEMMA_NAMES = ["boi_token", "image_token", "eoi_token", "boa_token", "audio_token", "eoa_token"]
_TOKEN_NAMES = {"gemma3": _GEMMA_NAMES, "gemma4": _GEMMA_NAMES, "mllama": ["bos_token"]}
_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}: "
    "{% for part in message.content %}{{ MARKS.get(part.type) or part.text }}"
    "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_vision(folder: Path, model_type: str) -> Path:
    """Write a vision-language model of one of the types in VISION, with its processor."""
    from mlx_vlm.utils import update_module_configs

    config, tokens, marks, processor = VISION[model_type]
    config = config | {"model_type": model_type, "eos_token_id": END_TOKEN}
    module = importlib.import_module(f"mlx_vlm.models.{model_type}")
    config_copy = copy.deepcopy(config)
    settings = module.ModelConfig.from_dict(config_copy)
    parts = ["text", "vision", *["audio"] * ("audio" in marks)]
    settings = update_module_configs(settings, module, config_copy, parts)
    save(folder, module.Model(settings), config)
    named = dict(zip(_TOKEN_NAMES.get(model_type, ()), tokens, strict=False))
    write_tokenizer_with(
        folder, tokens, chat_template=_TEMPLATE.replace("MARKS", str(marks)), **named
    )
    for name in ("preprocessor_config.json", "processor_config.json"):
        (folder / name).write_text(json.dumps(processor))
    return folder


def write_encoder(folder: Path, *, ranks: bool = False, modules: tuple[str, ...] = ()) -> Path:
    """Write a BERT embedding model, or a reranker if `ranks`. See `write_pooling` for `modules`."""
    from mlx_vlm.models.bert import bert, config

    settings = TEXT | {"model_type": "bert", "max_position_embeddings": 64, "num_labels": 1}
    model = (bert.SequenceClassificationModel if ranks else bert.Model)(
        config.ModelConfig.from_dict(settings)
    )
    save(folder, model, settings | {"architectures": ["BertForSequenceClassification"] * ranks})
    write_tokenizer_with(folder, [])
    if modules:
        write_pooling(folder, "cls_token", modules)
    return folder


def write_pooling(folder: Path, mode: str, modules: tuple[str, ...]) -> None:
    """Add sentence-transformers' files: a pooling `mode`, and the class names of its `modules`."""
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    listed = [{"type": f"sentence_transformers.models.{name}"} for name in modules]
    (folder / "modules.json").write_text(json.dumps(listed))


def write_stt_model(folder: Path) -> Path:
    """Write a Moonshine speech-to-text model."""
    from mlx_audio.stt.models import moonshine

    config = {"model_type": "moonshine", "vocab_size": 64, "hidden_size": 64}
    config |= {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1, "eos_token_id": -1}
    save(folder, moonshine.Model(moonshine.ModelConfig.from_dict(config)), config)
    write_tokenizer_with(folder, [])
    return folder


def write_enhancer(folder: Path) -> Path:
    """Write a DeepFilterNet speech-enhancement model."""
    from mlx_audio.sts.models import deepfilternet

    config = {"model_version": "DeepFilterNet3", "nb_erb": 32, "nb_df": 96}
    config |= {"emb_hidden_dim": 32, "df_hidden_dim": 32}
    network = deepfilternet.Model(deepfilternet.ModelConfig.from_dict(config)).model
    # The loader expects these modules' parts to be numbered from 0, as PyTorch does.
    for name in ("erb_conv1", "erb_conv2", "erb_conv3", "df_conv1"):
        network.enc[name] = {str(int(key) - 1): part for key, part in network.enc[name].items()}
    network.erb_fb = mx.ones(network.erb_fb.shape)
    save(folder, network, config)
    return folder


def write_tts_model(folder: Path) -> Path:
    """Write a Soprano text-to-speech model."""
    from mlx_audio.tts.models import soprano

    config = DECODER | {"model_type": "soprano", "tie_word_embeddings": False}
    settings = soprano.soprano.ModelConfig.from_dict(config | {"model_path": str(folder)})
    model = soprano.Model(settings)
    # Each token's id is the previous id plus 28. From the prompt's last token, "]" or 60, the
    # model reaches the end token in seven steps.
    embedding = model.language_model.embed_tokens
    embedding.weight *= 100
    model.language_model.lm_head.weight = mx.roll(embedding.weight, 28, axis=0)
    save(folder, model, config)
    write_tokenizer_with(folder, [])
    return folder


def write_dialogue_model(folder: Path) -> Path:
    """Write an LFM2-Audio model. As in the published one, its config names no model type."""
    from mlx_audio.sts.models import lfm_audio
    from mlx_audio.sts.models.lfm_audio import detokenizer
    from mlx_audio.sts.models.lfm_audio.model import IM_END_TOKEN

    backbone = TEXT | {"model_type": "lfm2", "num_hidden_layers": 2, "norm_eps": 1e-5}
    backbone |= {"max_position_embeddings": 512, "layer_types": ["conv", "full_attention"]}
    backbone |= {"conv_bias": False, "conv_L_cache": 3, "block_dim": 64, "block_ff_dim": 128}
    backbone |= {"block_multiple_of": 8, "block_ffn_dim_multiplier": 1.0}
    backbone |= {"block_auto_adjust_ff_dim": False}
    config: Config = {
        "lfm": backbone,
        "encoder": {"n_layers": 1, "d_model": 32, "n_heads": 2, "subsampling_conv_channels": 8},
        "depthformer": {"layers": 1, "dim": 16, "num_heads": 2, "num_kv_heads": 1},
        "adapter_hidden_dims": [32],
        "interleaved_n_text": 2,
        "interleaved_n_audio": 4,
    }
    mx.random.seed(0)
    model = lfm_audio.Model(lfm_audio.ModelConfig.from_dict(config))
    # A text token predicts itself, and an audio frame the end of the turn, so the reply is short.
    model.lfm.embed_tokens.weight[:94] *= 100  # The printable characters.
    model.audio_embedding.embedding.weight += model.lfm.embed_tokens.weight[IM_END_TOKEN]
    save(folder, model, config)
    codec = TEXT | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    decoder = detokenizer.LFM2AudioDetokenizer(detokenizer.DetokenizerConfig.from_dict(codec))
    save(folder / "audio_detokenizer", decoder, codec)
    write_tokenizer_with(folder, [])
    return folder


def save(folder: Path, model: Any, config: Config) -> None:
    """Write the config, and the model's weights with noise added."""
    mx.random.seed(0)
    weights = {
        # Weights that start at zero would hide whole branches.
        name: weight + 0.05 * mx.random.normal(weight.shape) if is_float(weight) else weight
        for name, weight in weights_of(model).items()
    }
    if config.get("model_type") == "moonshine":  # Its loader takes only PyTorch's layout.
        weights |= {n: w.swapaxes(1, 2) for n, w in weights.items() if w.ndim == 3}
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer_with(folder: Path, tokens: list[str], **settings: str) -> None:
    """Write the byte-level tokenizer, with more special `tokens` and tokenizer_config fields."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": END} | settings))
