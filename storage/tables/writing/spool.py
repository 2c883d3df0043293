"""Holds parsed rows until all are seen, since only then are their type and shard size known."""

import io
import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, starmap
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.locations import Location
from gatewright.storage.tables.features import gaps_by_row
from gatewright.storage.tables.in_memory import Target
from gatewright.storage.tables.limits import THREADS
from gatewright.storage.tables.matrices import csr, rows_of, stacked

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MEMORY_BYTES = 2**27
BYTES_FOR_THREADS = 2**21

Result = TypeVar("Result")


class Piece(NamedTuple):
    """Consecutive rows. Levels and labels are a vocabulary's codes.

    A CSR matrix here is canonical, holds no zeros, and may be a view of the caller's.
    """

    numbers: Matrix
    levels: NDArray[np.int32]
    labels: NDArray[np.int32]
    weights: NDArray[np.float64]
    groups: NDArray[np.uint64]
    # The buckets of all hashed columns, side by side.
    hashed: "csr_array | None" = None

    @property
    def has_sparse_parts(self) -> bool:
        return self.hashed is not None or isinstance(self.numbers, SparseRows)

    def rows(self, chosen: slice | NDArray[np.bool_]) -> "Piece":
        return Piece._make(rows_of(part, chosen) for part in self)

    def gap_count(self) -> int:
        return int(gaps_by_row(self.numbers, self.levels).sum())

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that it holds, as `from_arrays` takes it."""
        parts = self._asdict()
        if isinstance(numbers := self.numbers, SparseRows):
            parts |= {"numbers": numbers.dense, "dense": numbers.dense_features}
            parts |= _csr_arrays("sparse", numbers.sparse)
        if (hashed := parts.pop("hashed")) is not None:
            parts |= _csr_arrays("hashed", hashed)
        return parts

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Piece":
        piece = cls._make(
            [*(arrays[name] for name in cls._fields[:-1]), _csr_from("hashed", arrays)]
        )
        if (sparse := _csr_from("sparse", arrays)) is None:
            return piece
        return piece._replace(numbers=SparseRows(sparse, arrays["numbers"], arrays["dense"]))

    def recoded(self, codes: "Recoding") -> "Piece":
        levels = np.empty_like(self.levels)
        for at, index in enumerate(codes.levels):
            levels[:, at] = index[self.levels[:, at]]
        return self._replace(levels=levels, labels=codes.labels.take(self.labels))


def _csr_arrays(name: str, sparse: "csr_array") -> dict[str, NDArray[Any]]:
    parts = sparse.data, sparse.indices, sparse.indptr, np.array(sparse.shape)
    return {f"{name}{at}": part for at, part in enumerate(parts)}


def _csr_from(name: str, arrays: Mapping[str, NDArray[Any]]) -> "csr_array | None":
    if f"{name}0" not in arrays:
        return None
    data, indices, indptr, shape = (arrays[f"{name}{at}"] for at in range(4))
    return csr(data, indices, indptr, int(shape[1]))


class Recoding(NamedTuple):
    """The new code of each code of a piece. The last entry of each is for -1."""

    levels: Sequence[NDArray[np.int32]]
    labels: NDArray[np.int32]


class Pieces(Protocol):
    """The rows of a source, in this process or on the workers."""

    has_sparse_parts: bool

    def each(self, function: Callable[[Piece], Result]) -> Iterator[Result]:
        """The results for the pieces in order, cut as they happened to arrive."""

    def map(
        self, function: Callable[[int, Piece], Result], rows: int, count: int | None = None
    ) -> Iterator[Result]:
        """The results for the first `count` pieces of so many rows, which are numbered from 0."""


@dataclass(frozen=True)
class _Spilled:
    offset: int
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Spool:
    """The first pieces stay in memory. The rest go to a nameless file, which no crash can leave."""

    def __init__(self, target: Target) -> None:
        """For a dataset that will be in memory, all of them stay there."""
        self._file: IO[bytes] = io.BytesIO()
        self._room = math.inf
        if isinstance(target, Location):
            self._file = tempfile.TemporaryFile(dir=target.local_path)  # noqa: SIM115
            self._room = MEMORY_BYTES
        self._view_bytes = 0
        self._pieces: list[Piece | dict[str, _Spilled]] = []
        self.has_sparse_parts = False
        self._memory_bytes = 0

    def close(self) -> None:
        self._file.close()

    def keep(self, piece: Piece) -> None:
        """Hold on to views of the caller's arrays, which cost no memory."""
        self.has_sparse_parts |= piece.has_sparse_parts
        self._view_bytes += piece.numbers.nbytes
        self._pieces.append(piece)

    def append(self, piece: Piece) -> None:
        self.has_sparse_parts |= piece.has_sparse_parts
        arrays = piece.arrays()
        self._memory_bytes += sum(array.nbytes for array in arrays.values())
        if self._memory_bytes <= self._room:
            self._pieces.append(piece)
        else:
            self._pieces.append({name: self._spill(array) for name, array in arrays.items()})

    def each(self, function: Callable[[Piece], Result]) -> Iterator[Result]:
        return map(function, self._loaded())

    def map(
        self, function: Callable[[int, Piece], Result], rows: int, count: int | None = None
    ) -> Iterator[Result]:
        """Unlike a pool's own `map`, this holds only a few pieces in memory at a time."""
        numbered = enumerate(islice(self._in_pieces_of(rows), count))
        if count == 1 or self._view_bytes + self._memory_bytes < BYTES_FOR_THREADS:
            yield from starmap(function, numbered)
            return
        running: deque[Future[Result]] = deque()
        with ThreadPoolExecutor(THREADS) as pool:
            for index, piece in numbered:
                running.append(pool.submit(function, index, piece))
                if len(running) > THREADS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def in_turn(self, function: Callable[[int, Piece], Result], rows: int) -> Iterator[Result]:
        """As `map`, on this thread."""
        return starmap(function, enumerate(self._in_pieces_of(rows)))

    def _in_pieces_of(self, rows: int) -> Iterator[Piece]:
        """All rows, cut the same way however they arrived."""
        waiting: list[Piece] = []
        count = 0
        for piece in self._loaded():
            start = 0
            while start < len(piece.labels):
                stop = min(start + rows - count, len(piece.labels))
                waiting.append(piece.rows(slice(start, stop)))
                count, start = count + stop - start, stop
                if count == rows:
                    yield joined(waiting)
                    waiting, count = [], 0
        if waiting:
            yield joined(waiting)

    def _loaded(self) -> Iterable[Piece]:
        for piece in self._pieces:
            if isinstance(piece, Piece):
                yield piece
            else:
                yield Piece.from_arrays({name: self._load(each) for name, each in piece.items()})

    def _spill(self, array: NDArray[Any]) -> _Spilled:
        content = pa.compress(np.ravel(array).view(np.uint8).data, codec="lz4")
        offset = self._file.tell()
        self._file.write(content)
        return _Spilled(offset, len(content), array.shape, array.dtype)

    def _load(self, spilled: _Spilled) -> NDArray[Any]:
        array = np.empty(spilled.shape, spilled.dtype)
        if array.size == 0:
            return array
        self._file.seek(spilled.offset)
        content = pa.decompress(self._file.read(spilled.size), array.nbytes, codec="lz4")
        return np.frombuffer(content, spilled.dtype).reshape(spilled.shape)


def joined(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    return Piece._make(stacked(parts) for parts in zip(*pieces, strict=True))
