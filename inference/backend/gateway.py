"""The backend as the event loop sees it. Importing this module imports no MLX.

The other modules are imported inside jobs on the MLX thread, because mlx-lm takes seconds to import
and calls MLX as it does.
"""

import asyncio
import gc
from functools import cache
from pathlib import Path
from typing import Any

from inference.backend.loader.resident import ResidentWeights
from inference.core.concurrency import Executor
from inference.core.diffusion import DiffusionModel
from inference.core.footprint import ModelProfile
from inference.core.jobs import TaskModel
from inference.core.spec import Device, Dtype, MemoryUse, ModelKind, Shard
from inference.engine.stage import LoadedShard, StageShard
from inference.prefix_cache.disk import DiskCache
from inference.processing.multimodal import MultiModalProcessor
from inference.processing.tokenizer import Tokenizer


class Backend:
    """Owns the process's MLX thread, and loads and unloads models on `executor`, its main queue.

    A loaded model should be called through a queue of its own: see `Executor.new_queue`.
    """

    def __init__(self, *, trust_remote_code: bool = False) -> None:
        self.executor = Executor()
        self.trusts_remote_code = trust_remote_code
        self._has_imported_mlx_lm = False

    async def start(self) -> Device:
        """Prepares the device and describes it."""

        def job() -> Device:
            from inference.backend.base.device import prepare_device

            return prepare_device()

        return await self.executor.run(job)

    async def import_loader(self) -> None:
        """Does the imports that would otherwise add seconds to the first `load`."""
        await self.executor.run(__import__, "inference.backend.loader.shards")

    async def limit_memory(self, budget: int, wired: int) -> None:
        """Sets MLX's limits from the node's budget and the weights to wire, both in bytes."""

        def job() -> None:
            from inference.backend.base.device import limit_memory

            limit_memory(budget, wired)

        await self.executor.run(job)

    async def memory_use(self) -> MemoryUse:
        def job() -> MemoryUse:
            from inference.backend.base.device import memory_use

            return memory_use()

        return await self.executor.run(job)

    async def profile(self, path: Path, dtype: Dtype | None) -> ModelProfile:
        """A model's memory needs and possible cuts, found without reading its weights."""

        def job() -> ModelProfile:
            from inference.backend.loader.shards import profile_model
            from inference.backend.tasks.diffusion import is_diffusion, profile_diffusion_model

            _freeze_libraries()
            if is_diffusion(path):
                return profile_diffusion_model(path, dtype, self.trusts_remote_code)
            return profile_model(path, dtype, trust_remote_code=self.trusts_remote_code)

        return await self.executor.run(job)

    async def head_tensors(self, config: dict[str, Any], names: list[str]) -> set[str] | None:
        """Which of a checkpoint's tensors are its draft head's. None if no such head can run."""

        def job() -> set[str] | None:
            from inference.backend.compat.drafters import bundled_head_tensors

            return bundled_head_tensors(config, names)

        return await self.executor.run(job)

    async def load(
        self,
        path: Path,
        shard: Shard,
        resident: ResidentWeights | None = None,
        disk: DiskCache | None = None,
    ) -> StageShard:
        """Loads a shard, reusing any `resident` weights. Its prefix cache offloads to `disk`."""

        def job() -> StageShard:
            from inference.backend.loader.shards import load_model_shard

            _freeze_libraries()
            return load_model_shard(
                path, shard, trust_remote_code=self.trusts_remote_code, resident=resident, disk=disk
            )

        return await self.executor.run(job)

    async def load_diffusion_model(self, path: Path, dtype: Dtype | None) -> DiffusionModel:
        def job() -> DiffusionModel:
            from inference.backend.tasks.diffusion import Denoiser

            _freeze_libraries()
            return Denoiser(path, dtype, self.trusts_remote_code)

        return await self.executor.run(job)

    async def check_adapter(self, path: Path, adapter: Path, subject: str) -> None:
        """Raises a Failure about `subject` unless `adapter` suits the model. Headers are enough."""

        def job() -> None:
            from inference.backend.adapters.trial import check_adapter

            _freeze_libraries()
            check_adapter(path, adapter, subject, trust_remote_code=self.trusts_remote_code)

        await self.executor.run(job)

    async def check_task_model(self, path: Path, kind: ModelKind, dtype: Dtype | None) -> None:
        """Raises a Failure if a task model cannot load. Its weights' headers are enough."""

        def job() -> None:
            from inference.backend.tasks.loading import check_task_model

            _freeze_libraries()
            check_task_model(path, kind, dtype, trust_remote_code=self.trusts_remote_code)

        await self.executor.run(job)

    async def load_task_model(self, path: Path, kind: ModelKind, dtype: Dtype | None) -> TaskModel:
        """Loads a task model: one that embeds, reranks or handles audio."""

        def job() -> TaskModel:
            from inference.backend.tasks.loading import load_task_model

            _freeze_libraries()
            return load_task_model(path, kind, dtype, trust_remote_code=self.trusts_remote_code)

        return await self.executor.run(job)

    async def unload(
        self, *loaded: LoadedShard | TaskModel | DiffusionModel | ResidentWeights | None
    ) -> None:
        """Closes each, and returns once all freed memory is back, even that of a failed load."""

        def job() -> None:
            from inference.backend.base.device import release_memory

            for each in filter(None, loaded):
                each.close()
            release_memory()

        await self.executor.run(job)

    async def tokenizer(self, path: Path) -> Tokenizer:
        """Loads a model's tokenizer, with its multimodal processor if it takes media."""

        def job() -> Tokenizer:
            from inference.backend.checkpoint.tokenizers import load_tokenizer

            return load_tokenizer(path, trust_remote_code=self.trusts_remote_code)

        def mm_processor() -> MultiModalProcessor | None:
            from inference.backend.multimodal.processor import load_multimodal_processor

            return load_multimodal_processor(path, self.trusts_remote_code)

        if not self._has_imported_mlx_lm:
            await self.executor.run(__import__, "mlx_lm")
            self._has_imported_mlx_lm = True
        # Loading a tokenizer calls no MLX, and on the executor it would stall other models' steps.
        tokenizer = await asyncio.to_thread(job)
        tokenizer.mm_processor = await self.executor.run(mm_processor)
        return tokenizer


@cache
def _freeze_libraries() -> None:
    """Hides the imported libraries from the garbage collector. Call it before building any model.

    Each unload collects garbage, which would otherwise stop every thread for a fifth of a second.
    """
    gc.collect()
    gc.freeze()
