"""An engine that starts the next pass on a guess. `kernels/logistic/speculation.py` says why."""

import time
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from gatewright.accel.backends.opencl.gradient_engine import (
    HALF_EXPONENT,
    LEAST_EXPONENT,
    OpenCLGradient,
)
from gatewright.accel.backends.opencl.packs import Pack
from gatewright.accel.backends.opencl.sample_engine import ITEMS, OpenCLInverses
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sample_products import Singles
from gatewright.kernels.logistic.speculation import MomentumStep
from gatewright.kernels.sources import program_text

PROGRAM = program_text(
    "logistic/speculation.cl",
    constants={"ITEMS": ITEMS, "HALF_EXPONENT": HALF_EXPONENT, "LEAST_EXPONENT": LEAST_EXPONENT},
)
# A shorter pass ends before the guess is queued, and a longer one costs too much if it is wasted.
SHORTEST_PASS_SECONDS, LONGEST_PASS_SECONDS = 3e-4, 5e-3
# One work-group makes the guess.
MOST_PARAMETERS = 1 << 17
# It guesses while it has credit, which right guesses earn, and passes without a guess more slowly.
MOST_CREDIT, RIGHT, WRONG, NO_GUESS = 4, 1, -2, 0.25


class _Guess(NamedTuple):
    packs: list[weakref.ref[Pack]]
    events: list[cl.Event]
    started: float


class SpeculativeGradient(OpenCLGradient):
    _memory: cl.Buffer
    _guess: _Guess | None = None
    _credit: float = MOST_CREDIT
    _pass_seconds = 0.0

    def sums(self, handles: Sequence[Pack], parameters: Floats) -> Sums:
        runtime, guessed = self._runtime, self._start_pass(handles, parameters)
        started, sums = time.perf_counter(), self._pinned_sums()
        runtime.start_read(self._sums, sums)
        runtime.wait([*guessed, *runtime.take_events()])
        if not guessed:
            self._pass_seconds = time.perf_counter() - started
            self._credit = min(self._credit + NO_GUESS, MOST_CREDIT)
        return sums

    def speculative_sums(
        self, step: MomentumStep, handles: Sequence[Pack], parameters: Floats
    ) -> Sums:
        is_worthwhile = SHORTEST_PASS_SECONDS < self._pass_seconds < LONGEST_PASS_SECONDS
        is_worthwhile &= self._credit > 0 and parameters.size <= MOST_PARAMETERS
        if not (is_worthwhile and isinstance(step.inverses, OpenCLInverses)):
            return self.sums(handles, parameters)
        runtime, guessed = self._runtime, self._start_pass(handles, parameters)
        sums = self._pinned_sums()
        runtime.start_read(self._sums, sums)
        if not guessed:
            self._seed(step)
        with step.inverses.remembering():
            self._queue_guess(step.inverses)
            wanted = runtime.take_events()
            self._queue_pass(handles)
            ahead = runtime.take_events()
            runtime.wait([*guessed, *wanted])
        self._guess = _Guess([*map(weakref.ref, handles)], ahead, time.perf_counter())
        return sums

    def _start_pass(self, handles: Sequence[Pack], parameters: Floats) -> list[cl.Event]:
        """Returns the events of a pass that was started on a right guess, if one was."""
        asked = time.perf_counter()
        self._lay_out(parameters)
        guess, self._guess, self.head_start = self._guess, None, 0.0
        if guess and self._is_right(guess, handles):
            self._credit = min(self._credit + RIGHT, MOST_CREDIT)
            self.head_start = asked - guess.started
            return guess.events
        if guess:
            self._credit += WRONG
            self._runtime.wait(guess.events)  # Had it failed, it would have left sums behind.
        self._runtime.start_write(self._parameters, self._host_parameters)
        self._queue_pass(handles)
        return []

    def _is_right(self, guess: _Guess, handles: Sequence[Pack]) -> bool:
        is_on_these = [id(pack()) for pack in guess.packs] == [*map(id, handles)]
        return is_on_these and self._guessed.tobytes() == self._host_parameters.tobytes()

    def _seed(self, step: MomentumStep) -> None:
        room = step.trial
        fields = np.concatenate([*step[:-1], room], axis=None)
        self._memory = self._runtime.allocate(fields.nbytes)
        self._runtime.start_write(self._memory, fields)

    def _queue_guess(self, inverses: OpenCLInverses) -> None:
        plan = self._plan
        self._launch("guess_gradient", self._sums, self._sum_unit, inverses.given)
        inverses.queue_product(reads_given=True)
        layout = np.int32(plan.padded_features), np.int32(plan.half_pairs)
        self._launch("guess_trial", inverses.solved, self._parameters, *layout)
        self._runtime.start_read(self._parameters, self._guessed)

    def _launch(self, name: str, *given: object) -> None:
        kernel, shape = self._runtime.shared_kernel(PROGRAM, name), self.problem.shape
        self._runtime.launch(
            kernel, (ITEMS,), (ITEMS,), self._memory, *map(np.int32, shape), *given
        )

    @cached_property
    def _sum_unit(self) -> np.float64:
        return np.float64(1 / self.problem.fixed_point_scale)

    @cached_property
    def _guessed(self) -> Singles:
        return self._runtime.pinned_zeros(len(self._host_parameters), np.float32)
