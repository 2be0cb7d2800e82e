"""What each rank of a tensor-parallel group holds and does. Sizes are bytes."""

from dataclasses import dataclass, replace

from inference.spec import KvBits, ModelProfile


@dataclass(frozen=True)
class Share:
    profile: ModelProfile  # Of a rank's slices of all the layers.
    active: float  # The part of the weights that one token reads: most experts rest.
    sums: int  # Collectives in a step.
    summed: int  # The size of them all, for one token.

    @property
    def weights(self) -> int:
        return self.profile.weight_bytes(0, len(self.profile.layers))

    def packed(self, kv_bits: KvBits | None) -> "Share":
        return replace(self, profile=self.profile.packed(kv_bits))
