"""Two nodes with a split, scripted model, for the checks of real clients."""

from scripts.dev.checkpoints import write_weights
from tests.support.nodes import holders
from tests.support.scripted_models import CONFIG, SCRIPTED, TAGGED, TAGS, write_chat_tokenizer

# Tools appear by name alone, since each byte of a prompt is a token and clients offer dozens.
TEMPLATE = TAGGED.replace("tool | tojson", "tool.function.name")
# Only a scripted reply may reason, since random weights would do so for hundreds of tokens.
_UNSCRIPTED = "'say:' not in messages | map(attribute='content') | join"
TEMPLATE = TEMPLATE.replace("not enable_thinking", f"not enable_thinking or {_UNSCRIPTED}")
EMBEDDER = CONFIG | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True}


def start_scripted_pair(nodes):
    """Start two nodes that have the models `chat` and `embedding`, and split `chat` over both."""
    models = nodes.folder / "models"
    chat = write_weights(models / "chat", CONFIG | {"max_position_embeddings": 16384})
    write_chat_tokenizer(chat, TEMPLATE, TAGS)
    write_chat_tokenizer(write_weights(models / "embedding", EMBEDDER), TEMPLATE)
    pair = nodes.cluster(2, "--model-dir", models, "--min-nodes", 2, environment=SCRIPTED)
    pair[0].ask("/api/generate", {"model": "chat"})  # With no prompt, this only loads it.
    assert len(holders(pair[0], "chat")) == 2
    return pair
