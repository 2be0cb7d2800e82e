"""What compat/drafters.py assumes of mlx-vlm's drafters and mlx-lm's attention."""

from functools import partial

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from inference.backend.compat import drafters
from inference.backend.compat.drafters import observe_attention
from tests.integration.inference.compat.assumptions import assuming
from tests.support.draft_heads import HEADS, QWEN, write_head

assumes = partial(assuming, "drafters.py")
greedy = partial(mx.argmax, axis=-1)


@pytest.mark.parametrize("name", [name for name in HEADS if name != "gemma4_assistant"])
def test_a_drafter_drafts_from_an_empty_cache_and_from_a_filled_one(
    on_mlx, make_model, tmp_path, name
):
    target = make_model(tmp_path / "model", HEADS[name][0])

    def check():
        folder, model = write_head(tmp_path / "head", name), load_model(target)[0]
        with assumes("load_drafter gives a drafter and its kind, and its config names its layers"):
            drafter, kind = drafters.load_vlm_drafter(folder, model)
        first, second = (drafters.VlmDrafter(drafter, kind, model) for _ in range(2))
        hidden = mx.random.normal((1, 6, 64 * len(drafters.target_layers(drafter, kind, model))))
        with assumes("drafters have reset, prefill_from_target_hidden and draft_block"):
            at_once = first.propose(hidden, range(7), 3, greedy)
            assert len(at_once) == 3
        with assumes("accept_verified_tokens rolls back a draft, and appends the target's tokens"):
            second.propose(hidden[:, :3], range(4), 2, greedy)
            assert second.propose(hidden[:, 3:], range(3, 7), 3, greedy) == at_once
        with assumes("a copy has its own cache, and its seed is all that draft_block uses up"):
            assert first.propose_again(3, greedy) == ([] if kind == "dflash" else at_once)
        assert drafters.can_batch(drafter) == (name == "qwen3_5_mtp")
        if drafters.can_batch(drafter):
            head = drafters.BatchedMtp(drafter, model)
            with assumes("_forward_tokens runs on _cache from _next_position"):
                states = head.forward(
                    mx.arange(1, 7)[None], head.final_norm(hidden), head.make_cache(), [0]
                )
                assert greedy(head.logits(states))[0, -1] == at_once[0]

    on_mlx(check)


def test_a_splitter_names_a_bundled_heads_tensors(on_mlx):
    find = partial(on_mlx, drafters.bundled_head_tensors)
    with assumes("get_mtp_splitter finds a family by its config, and select_keys takes names"):
        assert find(QWEN, ["mtp.fc.weight", "lm_head.weight"]) == {"mtp.fc.weight"}
        assert find({"model_type": "llama"}, ["mtp.fc.weight"]) is None


def test_attention_can_be_observed(on_mlx, tiny):
    def shapes():
        model, seen = load_model(tiny)[0], []
        with observe_attention(lambda q, k, scale: seen.append((q.shape, k.shape, scale))):
            model(mx.array([[1, 2, 3]]))
        return seen

    with assumes("models look up mx.fast.scaled_dot_product_attention at each call"):
        assert on_mlx(shapes) == [((1, 4, 3, 16), (1, 2, 3, 16), 0.25)] * 4
