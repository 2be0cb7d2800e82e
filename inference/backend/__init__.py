"""All code that uses MLX. Importing this package imports no MLX, so a node starts at once.

Its layers, lowest first. Each imports only those before it, and any other part of `inference`.

compat      every use of the libraries' private parts
base        arrays, the device, model folders
kv_cache    running sequences' caches, prefix-cache blocks, quantized KV
sampling    from logits to tokens
multimodal  a chat's images, video and audio
checkpoint  builds a model or a tokenizer from its folder
adapters    LoRA adapters, applied to a loaded model
experts     keeps a mixture's experts on disk, and some in memory
split       runs a range of a model's layers
probe       finds a model's capabilities and memory needs
drafts      draft models and heads for speculative decoding
tasks       embedding, reranking, audio and diffusion models
worker      executes steps on a loaded shard
loader      loads a shard
gateway     `Backend`, through which the event loop calls all of these
"""

import ctypes
import os
import sys
from contextlib import suppress

# On CUDA, MLX otherwise raises once it has met some hundreds of shapes, as any long prompt has.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

# MLX's Linux wheel has a reference BLAS, twenty times slower. A faster one must be loaded first.
if sys.platform == "linux":
    with suppress(OSError):
        ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
