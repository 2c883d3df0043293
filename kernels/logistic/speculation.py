"""What a GPU needs to start the next pass before the host has taken its step.

A step takes the host as long as a million rows take a GPU. So `speculation.cl` guesses the step,
and the next pass runs while the host works it out. That pass counts only if the host then asks for
the very same parameters, so a guess never changes a result.
"""

from typing import NamedTuple

from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sample_products import GramInverses


class MomentumStep(NamedTuple):
    """The kernels read all but the last in this order. The first five are the solver's state."""

    trial: Floats
    origin: Floats
    origin_gradient: Floats
    origin_scaled: Floats
    velocity: Floats
    l2: Floats
    shares: Floats
    """Turn each column's sum into a mean, or into 0 if its parameters are fixed."""
    factors: Floats
    """On what each output's inverse gives."""
    energy: float
    step: float
    longest: float
    largest_step: float
    mean_share: float
    """Each output's in the mean that the preconditioner takes off; 0 if it takes none."""
    inverses: GramInverses
