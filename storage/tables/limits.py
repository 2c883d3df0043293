"""The largest inputs that are read. Anything past them is refused before memory is taken for it."""

from gatewright.kernels.logistic.problem import MAX_COEFFICIENTS
from gatewright.storage.errors import InputError
from gatewright.storage.host import CPU_COUNT

# A feature's number is an int32.
MAX_FEATURES = 2**31 - 1
MAX_DENSE_FEATURES = 1_000_000
MAX_CLASSES = 50_000
MAX_LEVELS = 2**24
MAX_LINE_CHARACTERS = 32_000_000
# Sums of squares of such values still fit a float64.
MAX_MAGNITUDE = 1e100
MAX_SHARDS = 100_000
MAX_SHARD_BYTES = 2**30
# That go over rows at once.
THREADS = min(CPU_COUNT, 8)


def check_feature_count(count: int, source: str, limit: int = MAX_FEATURES) -> None:
    if count > limit:
        raise InputError(f"{source} has {count:,} features, and the limit is {limit:,}. Use fewer.")
    if count == 0:
        raise InputError(f"{source} has no feature columns. Check the file and its delimiter.")


def check_model_size(features: int, classes: int, source: str) -> None:
    """Whatever the loss: two classes, which may share coefficients, never come near the limit."""
    if features * classes > MAX_COEFFICIENTS:
        raise InputError(
            f"{source}: {features:,} features x {classes:,} classes is past the limit of "
            f"{MAX_COEFFICIENTS:,} coefficients. Check the label column, or use fewer features."
        )
