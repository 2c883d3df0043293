"""How a gradient kernel is to be built, fed and launched."""

from collections.abc import Mapping
from dataclasses import dataclass

from gatewright.kernels.logistic.exact_sums import LOSS_WORDS
from gatewright.kernels.logistic.problem import Problem
from gatewright.kernels.sources import program_text

COLLECT_WORDS_ON_CPU = 2048


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class KernelPlan:
    """A tile rule's answer. With the problem, it fixes every rounding of the result."""

    problem: Problem
    source: str
    tiles: Mapping[str, int]
    """The kernel's own constants."""
    padded_features: int
    row_multiple: int
    """Every shard is padded to a multiple of this many rows."""
    block_rows: int
    """Rows summed in floating point; a multiple of `row_multiple`."""
    scratch_floats: int
    """Working memory for each slot."""
    collect_words: int = COLLECT_WORDS_ON_CPU

    @property
    def parameter_floats(self) -> int:
        return self.problem.outputs * (self.padded_features + 1)

    @property
    def slot_words(self) -> int:
        """The length of one slot of sums, rounded so that every slot is aligned."""
        return round_up(self.parameter_floats + LOSS_WORDS, 16)

    def program_text(self) -> str:
        problem = self.problem
        constants = {
            "OUTPUTS": problem.outputs,
            "FIRST_CLASS": problem.first_class,
            "SOFTMAX": problem.link == "softmax",
            "BYTE_ROWS": problem.row_type == "uint8",
            "PADDED_FEATURES": self.padded_features,
            "SCRATCH_FLOATS": self.scratch_floats,
            "SLOT_WORDS": self.slot_words,
            "COLLECT_WORDS": self.collect_words,
            **self.tiles,
        }
        return program_text("logistic/exact_sums.cl", self.source, constants=constants)
