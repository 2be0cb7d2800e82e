"""Experts that stay on disk."""

import asyncio
import os
from contextlib import closing
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from inference.backend.compat.weight_graphs import marking_loads
from inference.backend.experts.discovery import ExpertBlock
from inference.backend.experts.reader import ExpertReader
from inference.backend.experts.selection import NotStored, Selector
from inference.backend.experts.slots import SlotTable
from inference.core.direct_io import PAGE, DirectFile, aligned_buffer, padded
from inference.core.failures import Failure
from inference.core.request import EngineRequest, SamplingParams
from scripts.check.architectures import TINY_SCHEDULER, check, compare
from scripts.check.offload import OffloadingBackend
from scripts.dev.local_ring import local_ring
from tests.support.models import MIXTURE

EXPERTS = MIXTURE["num_experts"]


def each(tensors, prefix):
    return mx.stack([tensors[f"{prefix}{expert}"] for expert in range(3)])


LAYOUTS = {
    "stacked": lambda t: t["stacked"],
    "cast": lambda t: t["stacked"].astype(mx.float32),
    "one tensor each": lambda t: each(t, "e"),
    "fused": lambda t: mx.split(t["stacked"], 2, axis=1)[1],
    "fused, one tensor each": lambda t: each(t, "e")[:, 2:],
    "interleaved": lambda t: mx.contiguous(t["stacked"][:, 1::2]),
    "transposed": lambda t: t["stacked"][..., 2:].swapaxes(1, 2),
    "joined": lambda t: mx.concatenate([each(t, "e"), t["stacked"]], axis=1)[:, 1::3],
    "packed": lambda t: t["bytes"].view(mx.uint32).flatten(-2)[:, ::2],
    "rows of one matrix": lambda t: t["flat"].astype(mx.float32).reshape(3, 4, 6),
}


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    """A file's tensors as markers, and as they are."""
    file = str(tmp_path_factory.mktemp("experts") / "model.safetensors")
    shapes = {"stacked": (3, 4, 6), "flat": (12, 6)} | {f"e{e}": (4, 6) for e in range(3)}
    values = {name: mx.random.normal(shape).astype(mx.bfloat16) for name, shape in shapes.items()}
    values["bytes"] = mx.random.randint(0, 255, (3, 4, 2, 8)).astype(mx.uint8)
    mx.save_safetensors(file, values)
    return file, values


def traced(file, make):
    with marking_loads() as marked:
        return marked.graph_of(make(mx.load(file)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_expert_is_read_alone(tensors, layout):
    file, values = tensors
    graph, whole = traced(file, LAYOUTS[layout]), LAYOUTS[layout](values)
    for expert in range(3):
        selection = Selector().expert(graph, expert)
        data = {s: s.file.read_bytes()[s.offset :][: s.size] for s in selection.spans}
        array = selection.to_array(data)
        assert array.dtype == whole.dtype
        assert mx.array_equal(array, whole[expert : expert + 1])
        selection.copy_into(bits := np.zeros(array.shape, f"u{array.itemsize}"), data)
        assert mx.array_equal(mx.array(bits).view(array.dtype), array)
        most = {"joined": 96, "packed": 64}.get(layout, 24 if "fused" in layout else 48)
        assert sum(span.size for span in data) <= most


def test_computed_weights_are_not_offloaded(tensors):
    with pytest.raises(NotStored, match="Multiply"):
        Selector().expert(traced(tensors[0], lambda t: t["stacked"] * 2), 0)


def test_files_may_be_deleted_and_the_stores_written_to(tmp_path):
    files = [tmp_path / f"{expert}.safetensors" for expert in range(3)]
    for expert, file in enumerate(files):
        mx.save_safetensors(str(file), {"e": mx.full((4, 6), expert)})
    with marking_loads() as marked:
        graph = marked.graph_of(mx.stack([mx.load(str(file))["e"] for file in files]))
    block = ExpertBlock("experts", 0, {("up", "weight"): graph}, Selector())

    def values(reader):
        reads = reader.read(block, range(3), block.weights)
        return [read.weights()["up", "weight"].max().item() for read in reads]

    with closing(ExpertReader([block], None)) as own, closing(ExpertReader([block], tmp_path)) as s:
        files[1].unlink()
        assert values(own) == [0, 1, 2]
        os.utime(files[2], (1, 1))
        assert values(s) == [0, 1, 2]
        with pytest.raises(Failure, match=r"2\.safetensors has changed"):
            values(own)


def test_direct_reads_need_no_alignment(tmp_path):
    (path := tmp_path / "file").write_bytes(data := os.urandom(3 * PAGE + 7))
    with closing(DirectFile(path)) as file:
        for offset, size in ((0, 1), (PAGE - 1, PAGE + 2), (PAGE + 3, 2 * PAGE + 4)):
            assert file.read(offset, size, aligned_buffer(padded(size))) == data[offset:][:size]
        with pytest.raises(OSError, match="ends before"):
            file.read(3 * PAGE, 8, aligned_buffer(padded(8)))


def test_the_least_recently_used_expert_leaves():
    table = SlotTable()
    table.resize(3)

    def step(*needed):
        table.slots.update(loaded := table.make_room(needed))
        return set(loaded)

    assert [step(1, 2), step(3, 1), step(4)] == [{1, 2}, {3}, {4}]
    assert list(table.slots) == [1, 3, 4]
    assert step(5, 6, 7, 1) == {6, 7}  # A step's own experts stay, and then its most used.
    before = dict(table.slots)
    assert table.resize(2) == [before[6], before[7]]
    assert table.slots == {6: 0, 7: 1}


@pytest.mark.slow
def test_offloaded_equals_mlx_lm(backend, make_model, tmp_path):
    """Split, batched, with draft tokens and from the prefix cache."""
    offloading = OffloadingBackend(backend, 3 / EXPERTS)
    asyncio.run(check(offloading, make_model(tmp_path, MIXTURE, bits=4), stages=[2], brief=True))
    uses = [resident.experts.use() for resident in offloading.residents]
    assert len(uses) == 2
    assert all(use.hits and use.misses for use in uses)
    asyncio.run(offloading.close())


def test_experts_that_mlx_must_cast_give_the_same_tokens(backend, make_model, tmp_path):
    """They take the way into their slots that all experts take on CUDA."""
    folder = make_model(tmp_path, MIXTURE, dtype="float16")
    offloading = OffloadingBackend(backend, 3 / EXPERTS)

    async def reply(on):
        async with local_ring(on, folder, (0, 2), TINY_SCHEDULER, dtype="float32") as ring:
            return await ring.reply(EngineRequest((5, 6, 7), 8, SamplingParams(temperature=0)))

    compare(asyncio.run(reply(offloading)), asyncio.run(reply(backend)), "when offloaded")
    asyncio.run(offloading.close())


def assert_same(reply, expected):
    """Equal but for float32's last digits, which depend on how the experts are grouped."""
    assert reply == [replace(t, logprob=pytest.approx(t.logprob, abs=2e-6)) for t in expected]


def test_resizing_and_a_read_error(backend, make_model, tmp_path):
    folder, offloading = make_model(tmp_path, MIXTURE), OffloadingBackend(backend, 1)
    file, request = (
        folder / "model.safetensors",
        EngineRequest((5, 6), 3, SamplingParams(temperature=0)),
    )

    async def scenario():
        async with local_ring(offloading, folder, (0, 2), TINY_SCHEDULER) as ring:
            pool, expected = offloading.residents[0].experts, await ring.reply(request)
            whole = pool.use().resident
            for size in (whole // 2, whole // 16, whole, 0):
                await backend.executor.run(pool.resize, size)
                assert pool.use().resident == size
                assert_same(await ring.reply(request), expected)

            before = pool.use()
            await ring.reply(EngineRequest(tuple(range(16)), 1, SamplingParams(temperature=0)))
            read, misses = (
                pool.use().bytes_read - before.bytes_read,
                pool.use().misses - before.misses,
            )
            assert read == misses * whole // (2 * EXPERTS)  # Once each, though no slot holds it.

            data, modified = file.read_bytes(), file.stat().st_mtime_ns
            os.truncate(file, 0)
            with pytest.raises(Failure, match=r"model\.safetensors: the file ends before"):
                await ring.reply(request)
            file.write_bytes(data[:-100_000] + bytes(100_000))
            with pytest.raises(Failure, match=r"model\.safetensors has changed"):
                await ring.reply(request)
            file.write_bytes(data)
            os.utime(file, ns=(modified, modified))
            assert_same(await ring.reply(request), expected)
        await offloading.close()

    asyncio.run(scenario())
