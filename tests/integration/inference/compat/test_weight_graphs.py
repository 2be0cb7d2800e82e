"""What compat/weight_graphs.py assumes of the installed libraries."""

from functools import partial

import mlx.core as mx
import pytest

from inference.backend.compat.weight_graphs import STORED, marking_loads
from tests.integration.inference.compat.assumptions import assuming

assumes = partial(assuming, "weight_graphs.py")


@pytest.fixture
def file(tmp_path):
    path = tmp_path.resolve() / "weights.safetensors"
    mx.save_safetensors(str(path), {name: mx.ones((2, 4), mx.bfloat16) for name in "ab"})
    return path


def test_a_weight_is_traced_to_its_tensors(file):
    with assumes("mx.export_function gives its callback each primitive, with its arguments"):
        with marking_loads() as marked:
            tensors = mx.load(str(file))
            weight = mx.contiguous(mx.concatenate([tensors["b"], tensors["a"]], axis=1))
        graph = marked.graph_of(weight)
        assert (graph.operation, graph.arguments, graph.shape) == ("Concatenate", [1], (2, 8))
        sources = [(node.operation, *node.arguments) for node in graph.inputs]
        assert sources == [(STORED, file, "b"), (STORED, file, "a")]
        assert not marked.were_read


def test_reading_a_marker_is_noticed(file):
    with assumes("an array stops being lazy once anything computed from it is evaluated"):
        with marking_loads() as marked:
            mx.load(str(file))["a"].sum().item()
        assert marked.were_read
