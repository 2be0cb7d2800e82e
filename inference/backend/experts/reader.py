"""Reads experts from the checkpoint on other threads, a few ahead of the one in use."""

from collections import deque
from collections.abc import Collection, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import mlx.core as mx

from inference.backend.experts.discovery import ExpertBlock, WeightKey
from inference.backend.experts.selection import Selection, Span, SpanData
from inference.core.direct_io import READ_THREADS, DirectFile, aligned_buffer, padded
from inference.core.failures import Failure, FailureKind
from inference.core.time_sharing import is_shared, off_thread

Weights = dict[WeightKey, mx.array]  # Each is `[experts, rows, columns]`.

# The experts in flight: at most a quarter of a block's, which is half of the lease's read buffer.
MOST_IN_FLIGHT, IN_FLIGHT_SHARE = 16, 1 / 4


@dataclass(frozen=True)
class ReadExpert:
    """One expert's bytes. They last until the next expert is asked for."""

    selections: dict[WeightKey, Selection]
    data: SpanData

    def weights(self) -> Weights:
        return {key: selection.to_array(self.data) for key, selection in self.selections.items()}


@dataclass(frozen=True)
class _PendingExpert:
    """One expert whose spans are being read into `buffer`."""

    selections: dict[WeightKey, Selection]
    reads: dict[Span, Future[memoryview]]
    buffer: memoryview


class ExpertReader:
    """Owns a stage's open weight files, its read threads, and the buffers that they fill."""

    def __init__(self, blocks: Sequence[ExpertBlock]) -> None:
        self.bytes_read = 0
        paths = {path for block in blocks for path in block.files}
        self._files = {path: DirectFile(path) for path in paths}
        self._threads = ThreadPoolExecutor(READ_THREADS, "experts")
        count = int(min(block.count for block in blocks) * IN_FLIGHT_SHARE)
        size = max(sum(padded(span.size) for span in block.spans(0)) for block in blocks)
        # They are reused, since mapping fresh pages costs as much as reading into them.
        self._buffers = [aligned_buffer(size) for _ in range(min(max(1, count), MOST_IN_FLIGHT))]

    def read(
        self, block: ExpertBlock, experts: Iterable[int], keys: Collection[WeightKey]
    ) -> Generator[ReadExpert]:
        """Each expert in turn. Close the generator before the next call."""
        waiting, free, pending = deque(experts), list(self._buffers), deque[_PendingExpert]()
        try:
            while waiting or pending:
                while waiting and free:
                    pending.append(self._begin(block.select(waiting.popleft(), keys), free.pop()))
                yield self._finish(pending[0])
                free.append(pending.popleft().buffer)
        finally:  # No thread may still be writing to a buffer that the next call hands out.
            wait([read for expert in pending for read in expert.reads.values()])

    def close(self) -> None:
        self._threads.shutdown()
        for file in self._files.values():
            file.close()
        self._files, self._buffers = {}, []

    def _begin(self, selections: dict[WeightKey, Selection], buffer: memoryview) -> _PendingExpert:
        reads, used = {}, 0
        for span in {span for selection in selections.values() for span in selection.spans}:
            reads[span] = self._threads.submit(self._read_span, span, buffer[used:])
            used += padded(span.size)
            self.bytes_read += span.size
        return _PendingExpert(selections, reads, buffer)

    def _finish(self, expert: _PendingExpert) -> ReadExpert:
        if is_shared() and not all(read.done() for read in expert.reads.values()):
            mx.synchronize()  # Another model may have the device while this one waits.
            off_thread(wait, expert.reads.values())
        data = {span: read.result() for span, read in expert.reads.items()}
        return ReadExpert(expert.selections, data)

    def _read_span(self, span: Span, buffer: memoryview) -> memoryview:
        try:
            return self._files[span.file].read(span.offset, span.size, buffer)
        except OSError as error:
            message = f"an expert cannot be read from {span.file.name}: {error.strerror}."
            raise Failure(FailureKind.DISK_ERROR, message) from error
