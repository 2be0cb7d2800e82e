"""Builds a folder's model lazily with mlx-lm or mlx-vlm, to compute what transformers would.

`build_published` is the entry point. It shows the loader a normalized checkpoint, and then applies
the parts of the config that MLX's model ignores.
"""

import json
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlx_lm.utils import load_config, load_model

from inference.backend.base.device import forget_random_draws
from inference.backend.base.folders import cast, has_vision, read_json
from inference.backend.compat.corrected_models import has_corrected_class, model_classes
from inference.backend.compat.families import is_in_mlx_lm, is_in_mlx_vlm
from inference.backend.compat.rope import apply_rope_scaling
from inference.backend.compat.text_models import (
    apply_sliding_window,
    has_flag,
    load_with_weight_conversion,
    mlx_lm_accepts,
    needs_weight_conversion,
    set_flag,
)
from inference.backend.compat.vlm import VisionModel, VlmTextModel, load_vlm
from inference.backend.multimodal.processor import MediaProcessor
from inference.core.spec import Dtype
from inference.core.time_sharing import yield_turn
from inference.core.weight_files import INDEX, head_weights, is_weights, main_weights, part_weights
from inference.processing.model_config import (
    Config,
    ignored_windows,
    text_config,
    translate_config,
    unsupported_reason,
)

_CORRECTED = "corrected"


def build_published(
    path: Path, dtype: Dtype | None, trust_remote_code: bool, *, as_text: bool = False
) -> Any:
    """A generating model, built lazily, that computes what transformers would."""
    yield_turn()
    published = read_json(path / "config.json")
    config, is_builtin = translate_config(published), not published.get("model_file")
    if is_builtin and (reason := unsupported_reason(config)):
        raise ValueError(reason)
    with ExitStack() as links:
        folder = links.enter_context(normalized_checkpoint(path))
        if is_builtin and needs_weight_conversion(config):
            model = cast(load_with_weight_conversion(folder), dtype)
        else:
            model = build_model(folder, dtype, trust_remote_code, as_text=as_text)
        # The processor is loaded at the first image, maybe days later, so from the lasting path.
        if hasattr(model, "make_processor"):
            model.make_processor = partial(MediaProcessor, path, trust_remote_code)
        # Some models open their files again later, so the links last as long as the model.
        weakref.finalize(model, links.pop_all().close)
    if (is_builtin and _apply_ignored_config(model, config)) or config != published:
        set_flag(model, _CORRECTED)
    yield_turn()
    return model


def build_model(
    path: Path, dtype: Dtype | None, trust_remote_code: bool, *, as_text: bool = False
) -> Any:
    """The model as its library builds it, lazily and uncorrected. It is called as mlx-lm's are.

    With `as_text`, a vision model is built to take only text.
    """
    forget_random_draws()  # Those of models that were only profiled.
    config = load_config(path)
    if config.get("model_file") and not trust_remote_code:
        raise ValueError("it brings code of its own, which runs only with --trust-remote-code")
    takes_images = has_vision(path) and not as_text
    if takes_images or _needs_mlx_vlm(config):
        whole = cast(load_vlm(path, trust_remote_code), dtype)
        if takes_images:
            return VisionModel(whole, partial(MediaProcessor, path, trust_remote_code))
        return VlmTextModel(whole)
    model, _ = load_model(
        path, lazy=True, trust_remote_code=trust_remote_code, get_model_classes=model_classes
    )
    return cast(model, dtype)


def _needs_mlx_vlm(config: dict[str, Any]) -> bool:
    model_type = str(config.get("model_type", ""))
    if config.get("model_file") or not is_in_mlx_vlm(model_type):
        return False
    return not (is_in_mlx_lm(model_type) and mlx_lm_accepts(config))


@contextmanager
def normalized_checkpoint(
    path: Path, *, with_head: bool = False, **overrides: Any
) -> Iterator[Path]:
    """Yields a folder with a translated config and only the model's own weight files.

    It is `path` if nothing needs to change, or else a temporary folder of links. Each of MLX's
    loaders picks weight files by a rule of its own, so the links have names that all of them pick.
    Lazy weights hold their files open, and so outlive the links. `overrides` are config keys.

    `with_head` adds a draft head's own files, and leaves out the index, which may not list them.
    """
    published = read_json(path / "config.json")
    config = translate_config(published) | overrides
    found = (*path.glob("*"), *path.glob("*/*"))
    names = {file.relative_to(path).as_posix() for file in found if file.is_file()}
    weight_map = read_json(path / INDEX).get("weight_map", {})
    main, parts = main_weights(names, weight_map), set(part_weights(names))
    is_standard_layout = all(name.startswith("model") and "/" not in name for name in main)
    is_standard_layout &= set(filter(is_weights, names)) == main | parts
    if with_head:
        main, is_standard_layout = main | set(head_weights(names, main)), False
    if is_standard_layout and config == published:
        yield path
        return
    links = {name: name for name in names - {"config.json"}}
    if not is_standard_layout:
        links = {n: n for n in links.keys() - {INDEX} if n in parts - main or not is_weights(n)}
        links |= {f"model-{number}.safetensors": name for number, name in enumerate(sorted(main))}
    with TemporaryDirectory(prefix="ringlet-") as folder:
        for link, name in links.items():
            (view := Path(folder, link)).parent.mkdir(exist_ok=True)
            view.symlink_to(path.absolute() / name)
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


def is_corrected(model: Any) -> bool:
    """Whether `model` may compute other values than it would if MLX's own loader had built it."""
    return has_flag(model, _CORRECTED) or has_corrected_class(model)


def _apply_ignored_config(model: Any, config: Config) -> bool:
    """Applies the RoPE scaling and sliding windows that MLX's model ignores. True if it did."""
    changed = apply_rope_scaling(model.layers, text_config(config))
    windows = ignored_windows(config)
    for index, window in windows.items():
        apply_sliding_window(model.layers[index], window)
    return changed or bool(windows)
