"""What every source of images offers, and the source that is a set of files."""

import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gatewright.storage.errors import InputError
from gatewright.storage.host import CPU_COUNT
from gatewright.storage.images.decoders import Decoders
from gatewright.storage.images.framing import NO_BACKGROUND, Framing, Size
from gatewright.storage.images.listing import Listing, witnesses
from gatewright.storage.images.pictures import size_of
from gatewright.storage.images.portions import Chunk, Errors, Files, Portion, Traits, Undecoded
from gatewright.storage.locations import Location
from gatewright.storage.wording import setting

Reader = Callable[[int], Portion]
"""Gives the next so many images."""
Labels = list[str | None]

# How many images show whether a set uses the range of 16 bits.
SURVEYED_IMAGES = 1000
SURVEY_CHUNK = 8


@dataclass(frozen=True)
class Annotations:
    """What archives say of their images."""

    keys: Labels | None
    labels: Labels | None
    folders: Labels | None
    """The class folders inside them."""
    class_names: Sequence[str] | None
    """The labels in the order of their numbers."""


class ImageSet(ABC):
    def __init__(self, location: Location | None, count: int, names: Sequence[str] | None) -> None:
        self.location = location
        self.count = count
        self.names = names
        """None for the rows of an array, which are known by their numbers."""
        self.left_out: Counter[str] = Counter()
        self.row_bytes = 0
        """What an image takes up before it is framed, where that is known."""
        self.errors: Errors = {}
        """Of the images that are known to be unusable before any is read."""
        self.annotations: Annotations | None = None
        self.notes: list[str] = []
        """Choices that were made in opening it."""

    def __str__(self) -> str:
        return str(self.location or ("the array" if self.names is None else "the list"))

    def paths(self, start: int, stop: int) -> list[str]:
        """What a table calls these images. Bytes that are not UTF-8 are spelt out."""
        if self.names is None:
            return [str(row) for row in range(start, stop)]
        return [readable(name) for name in self.names[start:stop]]

    def path(self, row: int) -> str:
        return self.paths(row, row + 1)[0]

    def witnesses(self) -> list[Location]:
        """Files that a worker must be able to see."""
        return []

    def file_bytes(self) -> int:
        """Of a typical image, or 0 unless that is quick to find."""
        return 0

    def locations(self) -> Iterable[Location]:
        """Every file that it reads."""
        return []

    def labels_in(self, field: str) -> Labels | None:
        """Those in a column or under a JSON key, if there is one of this name."""
        return None

    def fitting(self, start: int, most_bytes: int) -> int:
        """How many images from `start` on the driver may hold at once."""
        return max(1, most_bytes // max(1, self.row_bytes))

    def picked(self, rows: Sequence[int]) -> Iterator[Portion]:
        """Single images. The rows rise."""
        read, reached = self.reader(0), 0
        for row in rows:
            if row > reached:
                read(row - reached)
            yield read(1)
            reached = row + 1

    def first_failure(self, errors: Errors) -> str:
        row = min(errors)
        return f"such as {self.path(row)!r}: {errors[row]}"

    def unusable(self, row: int, reason: str) -> InputError:
        return InputError(f"The image {self.path(row)!r} cannot be used: {reason}.")

    def none_usable(self, errors: Errors, tried: int) -> str:
        return (
            f"None of the {tried:,} images of {self} could be used, {self.first_failure(errors)}."
        )

    def check_depth(self, traits: Traits) -> None:
        """Raises if what decoding has found shows that the bit depth must be stated.

        One dark frame is no fault, so a dim image only raises the question for the whole set.
        """
        if Traits.DIM in traits and self.is_mostly_dim():
            raise InputError(
                f"The 16-bit images of {self} mostly use less than a quarter of their range, so "
                "they would be read as nearly blank. Say how many bits hold data, such as "
                f"{setting('bit_depth', 12)}, or {setting('bit_depth', 16)} if they really are "
                "that dark."
            )

    def is_mostly_dim(self) -> bool:
        """Asked only of a set with a dim image. A stored set has passed when it was made."""
        return False

    def shows_background(self) -> bool:
        """Whether the background makes a difference, as far as a sample of the images tells."""
        return False

    @abstractmethod
    def reader(self, start: int) -> Reader: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the images do."""


class EncodedSet(ImageSet):
    """Pictures that are still to be decoded."""

    @abstractmethod
    def reader_of(self, rows: Iterable[int]) -> Callable[[int], Undecoded]:
        """Gives the next so many of these rows, which rise. Others are not read."""

    def reader(self, start: int) -> Callable[[int], Undecoded]:
        return self.reader_of(range(start, self.count))

    def picked(self, rows: Sequence[int]) -> Iterator[Portion]:
        return map(self.reader_of(rows), [1] * len(rows))

    def common_size(self, most_pixels: int) -> Size | None:
        """That of all the pictures, if it is this small and quick to find."""
        return None

    def can_read_any(self, rows: Sequence[int], framing: Framing) -> bool:
        """Whether one of these rows, which rise, can be decoded."""
        if not rows:
            return False
        read = self.reader_of(rows)
        chunks = (Chunk(read(1), framing) for _ in rows)
        with Decoders(CPU_COUNT).expect(len(rows)) as decoders:
            return any(not chunk.errors for chunk in decoders.map(chunks))

    def is_mostly_dim(self) -> bool:
        """A survey alone decides, so that the order in which images are decoded does not."""
        return mostly_dim(self._survey)

    def shows_background(self) -> bool:
        return any(Traits.TRANSPARENT in traits for traits in self._survey)

    def _surveyed(self) -> Sequence[int]:
        """The rows that the survey's sample is spread over."""
        return range(self.count)

    @cached_property
    def _survey(self) -> list[Traits]:
        """Of each image in a fixed sample."""
        rows = self._surveyed()
        count = min(len(rows), SURVEYED_IMAGES)
        read = self.reader_of(sorted(rows[at * len(rows) // count] for at in range(count)))
        framing, step = Framing((1, 1), (1, 1), "nearest", background=NO_BACKGROUND), SURVEY_CHUNK
        chunks = (Chunk(read(step), framing) for _ in range(0, count, step))
        with Decoders(CPU_COUNT).expect(count) as decoders:
            return [traits for chunk in decoders.map(chunks) for traits in chunk.image_traits]


class FileSet(EncodedSet):
    def __init__(self, location: Location | None, listing: Listing) -> None:
        super().__init__(location, len(listing.files), listing.files.names)
        self.files = listing.files
        self.left_out = listing.left_out

    def witnesses(self) -> list[Location]:
        return witnesses(self.files)

    def file_bytes(self) -> int:
        path = self.files.location(self.count // 2).local_path
        with suppress(OSError, ValueError):
            return path.stat().st_size if path else 0
        return 0

    def locations(self) -> Iterable[Location]:
        return map(self.files.location, range(self.count))

    def common_size(self, most_pixels: int) -> Size | None:
        """Only headers are read, and only from a local disk, where that is quick."""
        common = None
        for position in range(self.count):
            path = self.files.location(position).local_path
            if path is None:
                return None
            size = size_of(path) if path.is_file() else None
            common = common or size
            if size is not None and (size != common or size[0] * size[1] > most_pixels):
                return None
        return common

    def reader_of(self, rows: Iterable[int]) -> Callable[[int], Files]:
        names = map(self.files.names.__getitem__, rows)
        return lambda count: Files(self.files.root, list(itertools.islice(names, count)))

    def fingerprint(self) -> str:
        return digest(f"{name} {stamp}" for name, stamp in stamps(self.files))

    def _surveyed(self) -> Sequence[int]:
        """Each file once, by name, whatever the order of a list."""
        rows = {name: row for row, name in enumerate(self.files.names)}
        return [rows[name] for name in sorted(rows)]


def count_within(ends: NDArray[np.int64], start: int, most_bytes: int) -> int:
    """At least one. `ends` is the running total of the images' sizes."""
    before = ends[start - 1] if start else 0
    return max(1, int(np.searchsorted(ends, before + most_bytes, "right")) - start)


def mostly_dim(images: Sequence[Traits]) -> bool:
    return sum(Traits.DIM in t for t in images) >= sum(Traits.BRIGHT in t for t in images)


def readable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def digest(texts: Iterable[object]) -> str:
    summary = hashlib.sha256()
    for text in texts:
        summary.update(f"{text}\0".encode(errors="surrogatepass"))
    return summary.hexdigest()


def stamps(files: Files) -> Iterable[tuple[str, str]]:
    """Each name with the file's size and time, or with its store's tag. No content is read."""
    if not files.root.is_local:
        return _stored_stamps(files)
    folder = f"{files.root}/"
    return ((n, _local_stamp(n if n.startswith("/") else folder + n)) for n in files.names)


def stamp_of(file: Location) -> str:
    return next(iter(stamps(Files(file.parent, [file.name]))))[1]


def _local_stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 - three times as fast as pathlib
        return f"{status.st_size} {status.st_mtime_ns}"
    return "missing"


def _stored_stamps(files: Files) -> Iterable[tuple[str, str]]:
    """One listing for each folder, because asking for each file takes a round trip."""
    import fsspec

    listed = None
    known: dict[str, str] = {}
    for position, name in sorted(enumerate(files.names), key=lambda item: item[1].rpartition("/")):
        file = files.location(position)
        if file.parent != listed:
            listed, known = file.parent, {}
            store, path = fsspec.url_to_fs(str(listed), use_listings_cache=False)
            with listed.explain_errors("list"), suppress(FileNotFoundError):
                known = {
                    entry["name"].rpartition("/")[2]: f"{entry.get('size')} {entry.get('ETag')}"
                    for entry in store.ls(path, detail=True)
                }
        yield name, known.get(file.name, "missing")
