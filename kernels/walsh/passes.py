"""How a transform is cut into passes over memory."""

from typing import NamedTuple

from gatewright.kernels.sources import program_text
from gatewright.kernels.target import Target

MOST_STAGES = 4
GROUP_ITEMS = 64


class Pass(NamedTuple):
    lanes: int
    stages: int
    stride_bits: int
    within_vectors: bool

    @property
    def floats_per_item(self) -> int:
        return self.lanes << self.stages

    def program_text(self) -> str:
        constants = {
            "LANES": self.lanes,
            "STAGES": self.stages,
            "WITHIN_VECTORS": self.within_vectors,
        }
        return program_text("walsh/walsh.cl", constants=constants)


def plan_passes(length: int, target: Target) -> list[Pass]:
    """The stages run in the same order under every plan, so all devices give the same bits."""
    lanes = min(length, 4 if target.is_gpu else 16 if target.vector_floats >= 16 else 8)
    stages = (length // lanes).bit_length() - 1
    # In the first pass a work-item's vectors are adjacent. On a GPU it takes just 32 bytes, so
    # that neighbouring work-items read neighbouring memory.
    first = min(stages, 1 if target.is_gpu else MOST_STAGES)
    passes = [Pass(lanes, first, 0, within_vectors=True)]
    for done in range(first, stages, MOST_STAGES):
        passes.append(Pass(lanes, min(MOST_STAGES, stages - done), done, within_vectors=False))
    return passes


def group_items(target: Target) -> int:
    return min(GROUP_ITEMS, target.max_group_items or 1)
