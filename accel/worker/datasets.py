"""Open a dataset on a worker, and make sure that it is the one the driver sees."""

from gatewright.storage.errors import GatewrightError, InputError
from gatewright.storage.tables.dataset import Dataset

REMEDY = "Keep datasets and runs on a path or URL that every node shares."


def open_shared_dataset(location: str, fingerprint: str) -> Dataset:
    try:
        dataset = Dataset.open(location)
    except GatewrightError as error:
        cause = str(error).split(". ")[0]
        raise InputError(f"it cannot see the data: {cause}. {REMEDY}") from error
    if dataset.fingerprint != fingerprint:
        raise InputError(f"it sees other data at {location}. {REMEDY}")
    return dataset
