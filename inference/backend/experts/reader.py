"""Reads experts from the checkpoint on other threads, a few ahead of the one in use."""

from collections import deque
from collections.abc import Collection, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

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

    def __init__(self, blocks: Sequence[ExpertBlock], store: Path | None) -> None:
        """Files under `store` may be written to, since that only fills their holes."""
        self.bytes_read = 0
        paths = {path for block in blocks for path in block.files}
        with ExitStack() as opened:
            self._files = {path: opened.enter_context(closing(DirectFile(path))) for path in paths}
            for block in blocks:
                block.selector.read_headers(block.files)
            opened.pop_all()
        self._must_not_change = {p for p in paths if not (store and store.resolve() in p.parents)}
        self._threads = ThreadPoolExecutor(READ_THREADS, "experts")
        count = int(min(block.count for block in blocks) * IN_FLIGHT_SHARE)
        # A model may append a shared expert to its stacks, which is stored unlike the others.
        ends = (block.spans(expert) for block in blocks for expert in (0, block.count - 1))
        size = max(sum(padded(span.size) for span in spans) for spans in ends)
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
        for path in self._must_not_change.intersection(span.file for span in data):
            if self._files[path].was_written:  # Its experts may not belong with the other weights.
                message = f"{path.name} has changed since the model was loaded. Load it again."
                raise Failure(FailureKind.MODEL_CHANGED, message)
        return ReadExpert(expert.selections, data)

    def _read_span(self, span: Span, buffer: memoryview) -> memoryview:
        try:
            return self._files[span.file].read(span.offset, span.size, buffer)
        except OSError as error:
            message = f"an expert cannot be read from {span.file.name}: {error.strerror}."
            raise Failure(FailureKind.DISK_ERROR, message) from error
