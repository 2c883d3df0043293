"""When a job's dataset stays in this process's memory, and who then computes its statistics."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from gatewright.accel.worker.columns_task import ColumnsTask, is_large
from gatewright.flows.progress import Monitor
from gatewright.flows.resources import Resources
from gatewright.kernels.logistic.moments import LANES
from gatewright.storage.host import memory_limit
from gatewright.storage.tables.dataset import is_dataset
from gatewright.storage.tables.in_memory import InMemory
from gatewright.storage.tables.readers.arrays import Arrays, Source, is_matrix, is_partitioned
from gatewright.storage.tables.readers.sources import source_files

# Even unpacked, files of this size are small beside any machine's memory.
SMALL_FILES_BYTES = 1 << 23
# A frame is converted, and its copies must leave room for the device's.
FRAME_SHARE_OF_MEMORY = 1 / 8
CELL_BYTES = 8


@contextmanager
def memory_for(
    source: Source, resources: Resources, monitor: Monitor, *, is_identified: bool
) -> Iterator[InMemory | None]:
    """None if the source must be sharded into a folder."""
    cluster = resources.cluster
    if not (cluster.is_in_process and _fits_in_memory(source)):
        yield None
        return
    X = source.X if isinstance(source, Arrays) else None
    rows, *others = getattr(X, "shape", None) or (0,)
    width = math.prod(others)
    if hasattr(X, "nnz") or width < LANES or not is_large(rows, width):
        yield InMemory(is_identified)
        return
    with cluster.pool(ColumnsTask, cluster.request.memory_bytes, listener=monitor) as pool:
        # A device takes one call at a time, and NumPy is quicker on the threads that write.
        on_device = InMemory(is_identified, partial(pool.call, ColumnsTask.measure))
        yield on_device if pool.call(ColumnsTask.has_kernel) else InMemory(is_identified)


def _fits_in_memory(source: Source) -> bool:
    if not isinstance(source, Arrays):
        if is_dataset(source):
            return False
        # A pipe or a URL may hold any amount.
        paths = [file.local_path for file in source_files(source)]
        sizes = [path.stat().st_size if path and path.is_file() else math.inf for path in paths]
        return sum(sizes) <= SMALL_FILES_BYTES
    if is_partitioned(source):
        return False
    cells = 0 if is_matrix(source) else math.prod(getattr(source.X, "shape", ()))
    return CELL_BYTES * cells <= FRAME_SHARE_OF_MEMORY * _memory_bytes()


_memory_bytes = cache(memory_limit)
