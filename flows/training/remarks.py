"""What a user should be told about a finished fit."""

from collections.abc import Iterator

import numpy as np

from gatewright.flows.prediction.evaluation import Evaluation
from gatewright.flows.solvers.bgd import ADVICE
from gatewright.flows.solvers.preconditioner import MAX_COUPLED_PARAMETERS
from gatewright.flows.solvers.state import STOP_REASONS
from gatewright.flows.training.fit import Fit
from gatewright.flows.training.settings import TrainSettings

NAMED_PAIRS = 3


def convergence_warning(fit: Fit, settings: TrainSettings) -> str | None:
    state = fit.state
    first, last = fit.history[0, 0], fit.history[-1, 0]
    if settings.solver == "bgd" and last > first:
        return f"The loss rose from {first:.4g} to {last:.4g}: training is diverging. {ADVICE}"
    if not state.converged and settings.tol > 0:
        is_large = np.count_nonzero(state.point) > MAX_COUPLED_PARAMETERS
        if settings.solver == "bgd":
            remedy = "Raise --iterations, or use the default --solver momentum."
        elif settings.l1 and settings.solver == "momentum" and is_large:
            remedy = "Use --solver lbfgs, which is quicker on correlated columns, or raise --l2."
        elif state.stop == "iterations":
            remedy = "Raise --iterations or --l2."
        else:
            remedy = "Look for nearly equal columns or extreme values, or raise --l2."
        return (
            f"Not converged after {state.iteration:,} iterations: {STOP_REASONS[state.stop]}, "
            f"with the gradient at {state.gradient_size:.1e}. {remedy}"
        )
    return None


def fit_warnings(fit: Fit, settings: TrainSettings, training: Evaluation) -> Iterator[str]:
    if warning := convergence_warning(fit, settings):
        yield warning
    apart = [metrics.label for metrics in training.per_class if metrics.f1 == 1]
    if apart and not settings.l2 and not settings.l1:
        which = "The classes are" if training.accuracy == 1 else f"The class {apart[0]!r} seems"
        yield (
            f"{which} perfectly separable, so without a penalty there is no finite "
            "optimum: the size of the coefficients is arbitrary. Give --l2."
        )
    if fit.duplicate_columns:
        names = fit.model.schema.feature_names
        pairs = [f"'{names[b]}' repeats '{names[a]}'" for a, b in fit.duplicate_columns]
        more = f", and {len(pairs) - NAMED_PAIRS} more" if len(pairs) > NAMED_PAIRS else ""
        yield (
            f"Duplicate columns share one effect between their coefficients: "
            f"{', '.join(pairs[:NAMED_PAIRS])}{more}. Leave them out with --ignore."
        )
