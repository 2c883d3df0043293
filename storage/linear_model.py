"""A trained logistic regression, apart from how it was trained."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.problem import Floats, Link
from gatewright.storage.tables.schema import Schema


@dataclass(frozen=True, eq=False)
class LinearModel:
    coef: Floats
    """(outputs, features), for the features after `schema.divide_by`."""
    intercept: Floats
    loss: Literal["softmax", "ovr"]
    schema: Schema

    @property
    def link(self) -> Link:
        return "softmax" if self.loss == "softmax" and len(self.coef) > 1 else "sigmoid"

    def stored_unit_parameters(self) -> Floats:
        """Coefficients for rows as they are read, undivided, with the intercept last."""
        return np.column_stack([self.coef / self.schema.divide_by, self.intercept])

    def log_probabilities(self, scores: Floats) -> Floats:
        return reference.log_probabilities(scores, self.link)
