"""Messages for the command line, reworded for the estimator's parameters."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from gatewright.storage.errors import GatewrightError

# Advice that has no parameter to match.
PHRASES = {
    "has no --l1": "has no L1 penalty",
    " (--divide-by), or lower --learning-rate": "",
    "name them with --missing-markers": "impute or drop them",
    "Raise --iterations or --l2": "Raise max_iter or lower C",
    "raise --l2": "lower C",
}
PARAMETERS = {
    "solver": "solver",
    "loss": "loss",
    "device": "device",
    "tol": "tol",
    "fit-intercept": "fit_intercept",
    "class-weight": "class_weight",
    "weight": "sample_weight",
    "iterations": "max_iter",
    "workers": "n_jobs",
}
FLAG = rf"--({'|'.join(PARAMETERS)})(?![\w-])"
CHOICE = re.compile(r"--(solver|loss|device) (momentum|lbfgs|bgd|ovr|cpu|gpu|fpga-sim|fpga)\b")


def in_parameters(message: str) -> str:
    for phrase, replacement in PHRASES.items():
        message = message.replace(phrase, replacement)
    message = CHOICE.sub(r"\1='\2'", message)
    message = re.sub(rf"^{FLAG} (\S+):", lambda bad: f"{PARAMETERS[bad[1]]}={bad[2]}:", message)
    return re.sub(FLAG, lambda flag: PARAMETERS[flag[1]], message)


@contextmanager
def errors_in_parameters() -> Iterator[None]:
    try:
        yield
    except GatewrightError as error:
        if len(error.args) == 1:
            error.args = (in_parameters(str(error)),)
        raise
