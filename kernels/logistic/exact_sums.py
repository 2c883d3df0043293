"""Sums that do not depend on the order of their terms. `exact_sums.cl` is the device's half.

A kernel sums a fixed block of rows in floating point and converts the result to integers.
Integer addition is associative, so cores, workers and the reducer may add blocks in any order
and get the same bits. The sums are one int64 array:

    the gradient in fixed point, row by row | LOSS_BINS bins of the loss | a non-finite count

The loss has no useful bound, so it is kept exactly: a float32's mantissa goes to the bin that
its exponent selects. A problem with folds has those words for each of its losses.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.kernels.logistic.folds import FoldSums
from gatewright.kernels.logistic.problem import Floats, Problem

Sums = npt.NDArray[np.int64]

EXPONENTS_PER_BIN = 16
LOSS_BINS = 256 // EXPONENTS_PER_BIN
LOSS_WORDS = LOSS_BINS + 1
_MANTISSA_BITS = 24
LOWEST_EXPONENT = -150  # of a mantissa's last bit, at biased exponent 0
_FLOAT32 = np.finfo(np.float32)


def sum_words(problem: Problem) -> int:
    return math.prod(problem.shape) + problem.losses * LOSS_WORDS


def zero_sums(problem: Problem) -> Sums:
    return np.zeros(sum_words(problem), np.int64)


def add_block(sums: Sums, problem: Problem, loss: float, gradient: Floats) -> None:
    """Add one block's result on the host, as a kernel does on its device."""
    if not (loss <= float(_FLOAT32.max) and np.isfinite(gradient).all()):
        sums[-1] += 1
        return
    sums[:-LOSS_WORDS] += np.rint(gradient.ravel() * problem.fixed_point_scale).astype(np.int64)
    # Two float32-sized pieces keep 48 bits of a float64.
    for _ in range(2):
        if loss >= float(_FLOAT32.tiny):
            fraction, exponent = math.frexp(loss)
            mantissa = int(math.ldexp(fraction, _MANTISSA_BITS))
            index, shift = divmod(exponent - _MANTISSA_BITS - LOWEST_EXPONENT, EXPONENTS_PER_BIN)
            sums[index - LOSS_WORDS] += mantissa << shift
            loss -= math.ldexp(mantissa, exponent - _MANTISSA_BITS)


def add_columns(sums: Sums, problem: Problem, narrow: Sums, columns: npt.NDArray[np.intp]) -> None:
    """Add the sums of a like problem that has only these columns, of which the last is -1."""
    loss_words = problem.losses * LOSS_WORDS
    gradient = sums[:-loss_words].reshape(problem.shape)
    gradient[:, columns] += narrow[:-loss_words].reshape(problem.outputs, -1)
    sums[-loss_words:] += narrow[-loss_words:]


def block_sums(problem: Problem, loss: float, gradient: Floats) -> Sums:
    """For a block that has only some of the problem's columns."""
    sums = np.zeros(gradient.size + LOSS_WORDS, np.int64)
    add_block(sums, problem, loss, gradient)
    return sums


def decode(sums: Sums, problem: Problem) -> tuple[float, Floats]:
    """The loss and gradient. The loss is infinite if any block's was not finite."""
    loss, gradient = split_sums(sums, problem)
    return loss, gradient / problem.fixed_point_scale


def split_sums(sums: Sums, problem: Problem) -> tuple[float, npt.NDArray[Any]]:
    """As `decode`, but the gradient stays in fixed point."""
    return _loss(sums[-LOSS_WORDS:]), sums[:-LOSS_WORDS].reshape(problem.shape)


def decode_folds(sums: Sums, problem: Problem) -> FoldSums:
    """A model's first loss is infinite if either was not finite."""
    fixed, words = np.split(sums, [math.prod(problem.shape)])
    taken, held_out = np.split(np.array([_loss(own) for own in words.reshape(-1, LOSS_WORDS)]), 2)
    gradients = fixed.reshape(-1, *problem.single.shape) / problem.fixed_point_scale
    return FoldSums(np.where(np.isinf(held_out), math.inf, taken), held_out, gradients)


def joined_sums(taken: Sequence[Sums], held_out: Sequence[Sums]) -> Sums:
    """Those of a problem with folds, from each model's on the rows that it takes and leaves out."""
    gradients = [own[:-LOSS_WORDS] for own in taken]
    return np.concatenate(gradients + [own[-LOSS_WORDS:] for own in (*taken, *held_out)])


def _loss(words: Sums) -> float:
    *bins, not_finite = words.tolist()
    if not_finite:
        return math.inf
    exact = sum(count << (index * EXPONENTS_PER_BIN) for index, count in enumerate(bins))
    return math.ldexp(exact, LOWEST_EXPONENT)
