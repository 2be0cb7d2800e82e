"""Check that each mixture of experts gives its library's tokens with most experts on disk.

    python -m scripts.check.offload [CONFIGS.json ...] [NAME ...]

It is the check of `scripts.check.architectures`, with pools of a third of the experts.
"""

import argparse
import asyncio
import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from inference.backend.gateway import Backend
from inference.backend.loader.resident import ResidentWeights
from inference.core.footprint import ModelProfile
from inference.core.spec import Dtype, Shard
from scripts.check.architectures import ONLY_IN_4_BITS, SAME_CHUNKS_ONLY, check
from scripts.dev import tiny_configs


class OffloadingBackend(Backend):
    """Loads every shard with `share` of its experts in memory, on the thread of `backend`."""

    def __init__(self, backend: Backend, share: float) -> None:
        vars(self).update(vars(backend))
        self.share = share
        self.residents: list[ResidentWeights] = []  # Of each shard that offloads.
        self._profiles: dict[tuple[Path, Dtype | None], ModelProfile] = {}

    async def profile(self, path: Path, dtype: Dtype | None) -> ModelProfile:
        if (path, dtype) not in self._profiles:
            self._profiles[path, dtype] = await super().profile(path, dtype)
        return self._profiles[path, dtype]

    async def load(self, path: Path, shard: Shard, *_: Any, **options: Any) -> Any:
        profile, resident = await self.profile(path, shard.dtype), ResidentWeights()
        footprint = profile.offloaded().footprint(shard.start, shard.stop)
        loaded = await super().load(path, replace(shard, footprint=footprint), resident, **options)
        if resident.experts:
            await self.executor.run(resident.experts.resize, int(self.share * footprint.experts))
            self.residents.append(resident)
        return loaded

    async def close(self) -> None:
        for resident in self.residents:
            await self.executor.run(resident.close)


async def check_one(plain: Backend, name: str, config: dict[str, Any], bits: int | None) -> str:
    """What became of one architecture. Raises if its tokens differ."""
    backend = OffloadingBackend(plain, 1 / 3)
    with tempfile.TemporaryDirectory() as scratch:
        write = tiny_configs.write_checkpoint
        folder = await backend.executor.run(write, Path(scratch), config, bits)
        profile = await backend.profile(folder, None)
        if not profile.can_offload:
            return "stays in memory" if any(layer.inactive for layer in profile.layers) else ""
        await check(backend, folder, stages=[2], brief=True, same_chunks=name in SAME_CHUNKS_ONLY)
        await backend.close()
    return "equal"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures, or files of their configs")
    parser.add_argument("--bits", type=int, choices=(4, 8))
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # mlx-vlm warns of each tower that a checkpoint lacks.
    files = [Path(name) for name in args.names if name.endswith(".json")]
    only = [name for name in args.names if not name.endswith(".json")]
    backend, wrong = Backend(), 0
    for name, config in tiny_configs.tiny_configs(files, only):
        if "expert" not in str(config) or (args.bits and name in tiny_configs.NOT_IN_4_BITS):
            continue
        try:
            bits = 4 if name in ONLY_IN_4_BITS else args.bits
            verdict = asyncio.run(check_one(backend, name, config, bits))
        except Exception as error:  # noqa: BLE001 (one crash must not hide the other results)
            verdict, wrong = f"WRONG: {error!r:.400}", wrong + 1
        if verdict:
            print(f"{name}: {verdict}", flush=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
