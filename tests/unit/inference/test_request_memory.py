"""What a request's adapter and media add to the leases."""

import pytest

from inference.core.adapters import AdapterRevision
from inference.core.footprint import Footprint, Scratch
from inference.core.request import EncoderMemory, EngineRequest
from inference.scheduler.memory import MemoryManager
from inference.scheduler.scheduler import Scheduler, SchedulerConfig
from inference.scheduler.sequence import Sequence


def demand_for(*sequences):
    callbacks = dict.fromkeys(("on_started", "on_extended", "preempt", "abort"))
    memory = MemoryManager(Scheduler(SchedulerConfig()), None, **callbacks)
    return memory._demand(dict.fromkeys(sequences, 256), 64)


@pytest.mark.parametrize(("adapter", "size"), [(None, 100), (AdapterRevision("a", "1"), 200)])
def test_an_adapter_doubles_the_scratch(adapter, size):
    demand = demand_for(Sequence(0, EngineRequest((1,) * 99, 5, adapter=adapter)))
    assert Footprint(0, scratch=Scratch(sizes=((100, 100), (100, 100)))).size(demand) == size


@pytest.mark.parametrize(("count", "size"), [(1, 110), (2, 116)])
def test_prompts_that_take_turns_each_hold_a_videos_features(count, size):
    request, encoder = EngineRequest((1,) * 99, 5), EncoderMemory(scratch=100, cache=10, held=3)
    assert demand_for(*(Sequence(n, request, encoder) for n in range(count))).encoder == size
