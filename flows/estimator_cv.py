"""The estimator that chooses its own penalty."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import numpy.typing as npt
from sklearn.metrics import check_scoring
from sklearn.model_selection import StratifiedGroupKFold, check_cv

from gatewright.flows.estimator import ColumnNames, Estimator, LogisticRegression
from gatewright.flows.options.training import AUTO, DEFAULT_FOLDS, DEFAULT_TOL, Loss, SolverName
from gatewright.flows.solvers.grid import Grid, Penalty
from gatewright.flows.stages.estimator_input import Examples, examples_for
from gatewright.flows.stages.training.selection import ListedFolds, Selection
from gatewright.kernels.logistic.folds import LARGEST_LOSS, MAX_FOLDS
from gatewright.kernels.logistic.problem import Floats
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.tables.options import DEFAULT_OPTIONS
from gatewright.storage.tables.readers.arrays import NAME
from gatewright.storage.tables.readers.sparse import canonical, is_sparse

if TYPE_CHECKING:
    from distributed import Client

LOG_LOSS = (None, "neg_log_loss")
RATIOS = {"l2": 0.0, "l1": 1.0}


class LogisticRegressionCV(Estimator):
    """`LogisticRegression` with the `C` that does best on held-out folds, refitted on all rows.

    Parameters
    ----------
    Cs : the values of `C` to try; a number of them between 1e-4 and 1e4; or "auto", for a grid
        that follows the data's scale and grows while the best lies at its edge.
    l1_ratios : the values of `l1_ratio` to try.
    penalty : "l2" and "l1" stand for the ratios 0 and 1. By default `l1_ratios` decides.
    cv : a number of stratified folds, a splitter, or pairs of training and test rows. Each fold
        must train on all the rows that it does not test, and no two may test the same row.
    scoring : a scorer or its name. By default, the negative log loss.
    tol, fit_intercept, class_weight, solver, max_iter, loss, text, hash, categorical, buckets,
    device, client, scratch, n_jobs, verbose, random_state : as in `LogisticRegression`.

    Attributes
    ----------
    C_, l1_ratio_ : the chosen values.
    Cs_, l1_ratios_ : those that were tried.
    scores_, n_iter_ : of shape (folds, l1_ratios, Cs).
    coefs_paths_ : of shape (folds, l1_ratios, Cs, outputs, features), with any intercept last.
    path_converged_ : of shape (l1_ratios, Cs). False where fits were cut short.
    classes_, coef_, intercept_, converged_ and the others : as in `LogisticRegression`.
    """

    def __init__(
        self,
        *,
        Cs: int | Sequence[float] | Literal["auto"] = "auto",
        l1_ratios: Sequence[float] = (0.0,),
        penalty: Literal["auto", "l2", "l1", "elasticnet"] = "auto",
        cv: Any = None,
        scoring: str | Callable[..., float] | None = None,
        tol: float = DEFAULT_TOL,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        solver: SolverName = "momentum",
        max_iter: int = 1000,
        loss: Loss = "softmax",
        text: ColumnNames = None,
        hash: ColumnNames = None,
        categorical: ColumnNames = None,
        buckets: int = DEFAULT_OPTIONS.buckets,
        device: str = "auto",
        client: "Client | None" = None,
        scratch: str | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.penalty = penalty
        self.cv = cv
        self.scoring = scoring
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.max_iter = max_iter
        self.loss = loss
        self.text = text
        self.hash = hash
        self.categorical = categorical
        self.buckets = buckets
        self.device = device
        self.client = client
        self.scratch = scratch
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Rows with the same value in `groups` are held out together."""
        Cs, ratios = self._grid()
        examples = examples_for(self, X, y, sample_weight)
        if is_sparse(examples.X):  # Splitters and scorers take rows of it, and trust its indices.
            examples = examples._replace(X=canonical(examples.X, NAME))
        total, folds = examples.total_weight, self._folds(examples, groups)
        strengths = None if Cs is None else tuple((1 / (Cs * total)).tolist())
        grid = Grid(tuple(Penalty(1 - ratio, ratio) for ratio in ratios), strengths=strengths)
        selection = Selection(folds, grid, self._criterion(examples, folds), keeps_points=True)
        _, path, plan = self._train(examples, {"l2": AUTO}, selection)

        assert path is not None
        strengths = strengths or tuple(path.strengths)
        self.Cs_ = 1 / (np.array(strengths) * total) if Cs is None else Cs
        self.l1_ratios_ = np.array(ratios)
        self.C_ = float(self.Cs_[strengths.index(path.best.strength)])
        self.l1_ratio_ = ratios[path.best.mix]
        done = {(own.mix, own.strength): own for own in path.done}
        table = [[done[mix, strength] for strength in strengths] for mix in range(len(ratios))]

        def by_fold(of_candidate: Callable[[Any], Any]) -> npt.NDArray[Any]:
            return np.moveaxis(np.array([list(map(of_candidate, row)) for row in table]), 2, 0)

        self.scores_ = -by_fold(lambda own: own.losses)
        self.n_iter_ = by_fold(lambda own: own.iterations) + 1
        self._path_models = by_fold(lambda own: list(map(plan.model, own.points)))
        self._path_has_intercepts = self.fit_intercept
        self.__dict__.pop("coefs_paths_", None)
        self.path_converged_ = np.array([[own.converged for own in row] for row in table])
        return self

    @cached_property
    def coefs_paths_(self) -> Floats:
        """It has a value for every feature, so it is made only when it is asked for."""
        models, width = self._path_models, self._fitted.width
        paths = np.zeros((*models.shape, self._fitted.outputs, width + self._path_has_intercepts))
        for at, model in np.ndenumerate(models):
            paths[at][:, model.held_features] = model.values
            paths[at][:, width:] = model.intercept[:, None]
        return paths

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """By `scoring` if that is given, or else the accuracy."""
        if self.scoring is None:
            return float(super().score(X, y, sample_weight))
        return _scored(self, self.scoring, X, y, sample_weight)

    def _grid(self) -> tuple[Floats | None, list[float]]:
        ratios = _numbers(self.l1_ratios)
        if not len(ratios) or not np.all((ratios >= 0) & (ratios <= 1)):
            raise ValueError(f"l1_ratios cannot be {self.l1_ratios!r}. Give numbers from 0 to 1.")
        if self.penalty not in ("auto", "elasticnet", *RATIOS):
            raise ValueError(f"penalty cannot be {self.penalty!r}. Give l1_ratios in its place.")
        if self.penalty in RATIOS:
            if ratios.any() and np.any(ratios != RATIOS[self.penalty]):
                raise ValueError(f"penalty={self.penalty!r} contradicts l1_ratios. Give one.")
            ratios = np.array([RATIOS[self.penalty]])
        if isinstance(self.Cs, str) and self.Cs == AUTO:
            return None, ratios.tolist()
        count = self.Cs if isinstance(self.Cs, Integral) else None
        Cs = _numbers(self.Cs) if count is None else np.logspace(-4, 4, max(int(count), 0))
        if not len(Cs) or not np.all((Cs > 0) & np.isfinite(Cs)):
            raise ValueError(
                f"Cs cannot be {self.Cs!r}. Give 'auto', a count, or finite numbers above 0."
            )
        return Cs, ratios.tolist()

    def _folds(self, examples: Examples, groups: Any) -> ListedFolds:
        indices, rows = examples.indices, len(examples.indices)
        splitter = check_cv(self.cv, indices, classifier=True)
        if groups is not None and (self.cv is None or isinstance(self.cv, Integral)):
            splitter = StratifiedGroupKFold(self.cv or DEFAULT_FOLDS)
        folds, count = np.full(rows, -1, np.int8), 0
        for count, (training, test) in enumerate(splitter.split(examples.X, examples.y, groups), 1):
            if count > MAX_FOLDS:
                raise ValueError(f"cv has more than {MAX_FOLDS} folds. Give fewer.")
            uses = np.bincount(np.r_[np.arange(rows)[training], np.arange(rows)[test]], None, rows)
            if np.any(uses != 1) or np.any(folds[test] >= 0):
                raise ValueError(
                    "Each fold of cv must train on all the rows that it does not test, and no two "
                    "may test the same row. For other splits, put LogisticRegression in a "
                    "GridSearchCV."
                )
            folds[test] = count - 1

        def class_weights() -> Floats:
            classes = len(examples.classes)
            cells = (folds.astype(np.intp) + 1) * classes + indices
            held = np.bincount(cells, examples.weights, (count + 1) * classes)
            return held.reshape(-1, classes).astype(float)

        # A fold with a whole class would have an infinite loss under every penalty.
        held = class_weights()
        is_whole = (np.count_nonzero(held, axis=0) == 1) & (held[0] == 0)
        folds[is_whole[indices]] = -1
        held = class_weights()[1:]
        if not count or not held.any(axis=1).all():
            raise ValueError(
                "A fold of cv tests no row that has a weight above zero and a class that the fold "
                "trains on. Give fewer folds, or shuffle them."
            )
        return ListedFolds(folds, held)

    def _criterion(
        self, examples: Examples, folds: ListedFolds
    ) -> Callable[[int, LinearModel], float] | None:
        """None where the score is the loss that the devices give with every pass."""
        if self.scoring in LOG_LOSS and self.class_weight is None and self.loss == "softmax":
            return None
        check_scoring(self, self.scoring)
        scored = LogisticRegression(loss=self.loss)
        scored.n_features_in_, examples = self.n_features_in_, examples.indexable()

        def criterion(fold: int, model: LinearModel) -> float:
            scored._take(model, examples)
            test = np.flatnonzero(folds.of_rows == fold)
            weights = None if examples.sample_weight is None else examples.sample_weight[test]
            score = _scored(scored, self.scoring, examples.rows(test), examples.y[test], weights)
            if not math.isfinite(score):
                raise ValueError(f"scoring gave {score} on fold {fold}. Give fewer folds.")
            return -score

        return criterion


def _scored(model: Estimator, scoring: Any, X: Any, y: Any, weights: Any) -> float:
    # scikit-learn's own log loss refuses rows that lack one of the classes.
    if scoring in LOG_LOSS and np.isin(y, model.classes_).all():
        logs = model.predict_log_proba(X)[np.arange(len(y)), model.classes_.searchsorted(y)]
        return float(np.average(np.maximum(logs, -LARGEST_LOSS), weights=weights))
    weighting = {} if weights is None else {"sample_weight": weights}
    return float(check_scoring(model, scoring)(model, X, y, **weighting))


def _numbers(values: Any) -> Floats:
    """Empty unless it is a list of numbers."""
    array = np.asarray(values)
    return array.astype(float) if array.ndim == 1 and array.dtype.kind in "iuf" else np.zeros(0)
