"""That compat/corrected_models.py attends as the published code does, however a text is fed."""

from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import phi3small, plamo3

from inference.backend.checkpoint.build import build_published, is_corrected
from inference.backend.compat import layer_caches as compat
from inference.backend.compat.graphs import uncompiled
from tests.integration.inference.compat.assumptions import assuming
from tests.support.models import BASE

LENGTH, HEADS, BLOCK, NEAR, STRIDE, WINDOW = 140, 4, 32, 2, 3, 8
SHAPE = BASE | {"num_hidden_layers": 2, "num_attention_heads": HEADS, "head_dim": 16}
PLAMO = SHAPE | {"model_type": "plamo3", "window_size": WINDOW, "sliding_window_pattern": 2}
PHI = SHAPE | {"model_type": "phi3small", "dense_attention_every_n_layers": 2}
PHI |= {"ff_intermediate_size": 64, "gegelu_limit": 20.0, "layer_norm_epsilon": 1e-5}
PHI |= {"blocksparse_block_size": BLOCK, "blocksparse_num_local_blocks": NEAR}
PHI |= {"blocksparse_vert_stride": STRIDE, "mup_embedding_multiplier": 1, "mup_use_scaling": False}


def phi_sees(head, query, key):
    return query // BLOCK - key // BLOCK < NEAR or (key // BLOCK + head + 1) % STRIDE == 0


def plamo_sees(head, query, key):
    return query - key <= WINDOW


@pytest.mark.parametrize(
    ("config", "module", "sees"), [(PHI, phi3small, phi_sees), (PLAMO, plamo3, plamo_sees)]
)
def test_chunks_steps_and_batches_give_the_published_attention(
    on_mlx, make_model, tmp_path, monkeypatch, config, module, sees
):
    causal = np.tri(LENGTH, dtype=bool)
    masks = [
        causal & np.fromfunction(np.vectorize(sees), (HEADS, LENGTH, LENGTH), dtype=int),
        causal,
    ]

    def attend_as_published(queries, keys, values, scale, **_):
        mask = mx.array(masks.pop(0))
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    @uncompiled()
    def gaps(folder):
        model, text = build_published(folder, None, False), mx.arange(LENGTH)[None] * 7 % 200
        assert is_corrected(model)
        with monkeypatch.context() as patched:
            patched.setattr(module, "scaled_dot_product_attention", attend_as_published)
            expected = model(text)[0]
        assert not masks

        def fed(*bounds):
            cache = compat.make_layer_caches(model)
            logits = [model(text[:, a:b], cache=cache)[0] for a, b in pairwise(bounds)]
            return cache, mx.concatenate(logits)

        batch = compat.merge([fed(0, length)[0] for length in (101, 128)])
        together = model(text[0, mx.array([[101], [128]])], cache=batch)[:, 0]
        results = [(fed(0, 50, 107, 126, 127, 128, 129, LENGTH)[1], expected)]
        results += [(together, expected[mx.array([101, 128])])]
        return [((got - wanted).abs().max() / wanted.std()).item() for got, wanted in results]

    with assuming("corrected_models.py", f"{config['model_type']} keeps its attention's internals"):
        assert max(on_mlx(gaps, make_model(tmp_path, config))) < 1e-4
