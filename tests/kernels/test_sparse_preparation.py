"""Sparse rows are prepared as the same rows would be if dense."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array

from gatewright.kernels.logistic.basis import Basis
from gatewright.kernels.logistic.preparation import Preparation, joined, tiles
from gatewright.kernels.logistic.sparse_preparation import SparsePreparation
from gatewright.kernels.logistic.sparse_rows import SparseRows

ROWS, USED, DENSE = 300, 40, np.array([3, 17])


def prepared_both_ways(width, is_scaled):
    random = np.random.default_rng(0)
    used = np.sort(random.choice(width, USED, replace=False))
    whole = random.normal(size=(ROWS, USED)) * (random.random((ROWS, USED)) < 0.1)
    whole[[0, 50, -1]] = whole[:, DENSE] = 0
    compact = csr_array(whole)
    whole[:, DENSE] = 1.7e9 + random.normal(size=(ROWS, 2))
    sparse = csr_array((compact.data, used[compact.indices], compact.indptr), shape=(ROWS, width))
    centre, scale = np.zeros(USED), np.exp2(random.integers(-2, 3, USED) * is_scaled)
    centre[DENSE], scale[DENSE] = 1.7e9, 4
    classes = np.array([1, 2.0]), np.array([0.1, 0.2])
    dense = Preparation(centre, scale, Basis(), *classes, np.zeros(USED), np.full(USED, np.inf), 0)
    ours = SparsePreparation(centre, scale, *classes, np.zeros(len(DENSE)), used, DENSE)
    return ours, SparseRows(sparse, whole[:, DENSE], used[DENSE]), dense, whole


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("width", [USED, 500, 2**24])
def test_sparse_rows_are_prepared_like_dense_ones(width, is_scaled):
    ours, stored, dense, whole = prepared_both_ways(width, is_scaled)
    before, labels = pickle.dumps(ours), np.arange(ROWS, dtype=np.int32) % 2
    shard, expected = ours.prepare(stored, labels, None), dense.prepare(whole, labels, None)
    np.testing.assert_array_equal(shard.rows.values.toarray(), expected.rows.values, strict=True)
    np.testing.assert_array_equal(shard.rows.weights, expected.rows.weights)
    np.testing.assert_array_equal(ours.exact(stored).toarray(), dense.exact(whole))
    sample = joined([ours.sample(shard, seed) for seed in (1, 2)])
    drawn = joined([dense.sample(expected, seed) for seed in (1, 2)]).drawn
    np.testing.assert_array_equal(
        ours.exact(sample.drawn.values).toarray(), dense.exact(drawn.values)
    )
    assert pickle.dumps(ours) == before
    assert ours.exact(stored[:0]).shape == (0, USED + 1)


def test_tiles_of_sparse_rows_follow_the_non_zeros(monkeypatch):
    monkeypatch.setattr("gatewright.kernels.logistic.preparation.NONZEROS_PER_STEP", 8)
    rows = SparseRows.of(csr_array(np.arange(20) < np.array([0, 20, 1, 0, 0, 3, 0])[:, None]))
    assert list(tiles(rows)) == [slice(0, 2), slice(2, 3), slice(3, 7)]
    assert list(tiles(rows[:0])) == []
