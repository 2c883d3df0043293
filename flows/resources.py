"""What a session holds between its jobs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from gatewright.accel.cluster.compute import Compute
from gatewright.storage.host import CPU_COUNT, memory_limit
from gatewright.storage.locations import Location

if TYPE_CHECKING:
    from distributed import Client

    from gatewright.accel.cluster.connection import Cluster
    from gatewright.storage.images.decoders import Decoders
    from gatewright.storage.models.cache import ModelCache
    from gatewright.storage.tables.writing.cache import DatasetCache

# For copies of the datasets that jobs made in memory.
KEPT_SHARE_OF_MEMORY = 1 / 16


class Resources(ExitStack):
    """Nothing starts before a job needs it, and closing ends all of it."""

    def __init__(
        self,
        compute: Compute,
        client: "Client | None",
        *,
        is_lasting: bool,
        in_process: bool = False,
        scratch: str | None = None,
    ) -> None:
        """`in_process` starts no worker. `scratch` takes the place of the temporary folder."""
        super().__init__()
        self.compute = compute
        self.client = client
        self.is_lasting = is_lasting
        """False if one job is all there will be, so that nothing is worth keeping."""
        self._in_process, self._scratch = in_process, scratch
        self._cluster: Cluster | None = None
        self._lock = threading.Lock()

    @property
    def cluster(self) -> "Cluster":
        """It starts in the background, so a job asks early and then prepares its data."""
        from gatewright.accel.cluster.connection import open_cluster

        with self._lock:
            if self._cluster is None or self._cluster.is_spoiled:
                opening = open_cluster(self.compute, self.client, in_process=self._in_process)
                self._cluster = self.enter_context(opening)
            return self._cluster

    @cached_property
    def models(self) -> "ModelCache":
        from gatewright.storage.models.cache import ModelCache

        return ModelCache()

    @cached_property
    def decoders(self) -> "Decoders":
        """For the pictures that loaded networks are called on."""
        from gatewright.storage.images.decoders import Decoders

        return self.enter_context(Decoders(CPU_COUNT))

    @cached_property
    def datasets(self) -> "DatasetCache":
        from gatewright.storage.tables.writing.cache import DatasetCache

        @cache
        def folder() -> Path:
            return Path(self.enter_context(TemporaryDirectory(prefix="gatewright-")))

        return DatasetCache(folder, int(KEPT_SHARE_OF_MEMORY * memory_limit()))

    @contextmanager
    def scratch_folder(self) -> Iterator[Location]:
        """A name for a folder of one job, which goes with the block."""
        with TemporaryDirectory(prefix="gatewright-") as local:
            folder = Location(self._scratch or local) / Path(local).name
            try:
                yield folder
            finally:
                folder.remove()
