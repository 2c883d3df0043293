"""Local paths and fsspec URLs behind one type, with failures that a user can act on."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from gatewright.storage.errors import InputError, RunError

if TYPE_CHECKING:
    from zarr.abc.store import Store

# fsspec lets their exceptions through, and they share no base class with OSError.
NETWORK_LIBRARIES = ("aiohttp", "aiobotocore", "botocore")


class Location:
    """A file or folder. `str()` gives an absolute form that another process can reopen."""

    def __init__(self, where: str | os.PathLike[str] | Location) -> None:
        text = str(where) if isinstance(where, Location) else os.fspath(where)
        text = text.removeprefix("file://")
        if not text:
            raise InputError("An empty path was given. Name a file or folder.")
        self.is_local = "://" not in text
        if self.is_local:
            self._text = os.path.normpath(Path(text).expanduser().absolute())
        else:
            self._text = text.rstrip("/")

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Location({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self._text.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self._text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The ending in lower case, such as `.csv`."""
        return Path(self.name).suffix.lower()

    @property
    def parent(self) -> Location:
        return Location(self._text.rpartition("/")[0] or "/")

    @property
    def local_path(self) -> Path | None:
        return Path(self._text) if self.is_local else None

    @property
    def _fs(self) -> Any:
        import fsspec

        if self.is_local:
            return fsspec.filesystem("file")
        try:
            # Other processes write to the same store, so a remembered listing would go stale.
            return fsspec.url_to_fs(self._text, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {self}: {error}") from error

    def exists(self) -> bool:
        with self.explain_errors("read"):
            return bool(self._fs.exists(self._text))

    def is_folder(self) -> bool:
        with self.explain_errors("read"):
            return bool(self._fs.isdir(self._text))

    def size(self) -> int:
        with self.explain_errors("read"):
            return int(self._fs.size(self._text))

    def children(self) -> list[Location]:
        """What lies directly in this folder, sorted by name."""
        with self.explain_errors("list"):
            paths = self._fs.ls(self._text, detail=False)
        return self._from_paths(paths)

    def files(self) -> list[Location]:
        """Every file under this folder, sorted."""
        with self.explain_errors("list"):
            return self._from_paths(self._fs.find(self._text))

    def glob(self) -> list[Location]:
        """What matches this location when it is taken as a pattern, sorted."""
        with self.explain_errors("list"):
            return self._from_paths(self._fs.glob(self._text))

    def _from_paths(self, paths: Iterable[str]) -> list[Location]:
        if not self.is_local:
            # Listings leave out the protocol and, on some file systems, the host.
            prefix = self._text.removesuffix(self._fs._strip_protocol(self._text).lstrip("/"))
            paths = [prefix + path.lstrip("/") for path in paths]
        return [Location(path) for path in sorted(paths)]

    def contains(self, other: Location) -> bool:
        """Whether `other` is this location or lies under it, following links."""
        if self.is_local and other.is_local:
            return Path(other._text).resolve().is_relative_to(Path(self._text).resolve())
        return f"{other}/".startswith(f"{self}/")

    def open(self) -> BinaryIO:
        """Open for reading bytes."""
        with self.explain_errors("read"):
            if self.is_local:
                return Path(self._text).open("rb")
            return cast(BinaryIO, self._fs.open(self._text, "rb"))

    def read_bytes(self) -> bytes:
        with self.explain_errors("read"), self.open() as file:
            return file.read()

    def write_bytes(self, content: bytes) -> None:
        """Replace the file in one step, making its folder if need be."""
        with self.writing() as file:
            file.write(content)

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """A seekable file that takes this location's place if the block ends without an error."""
        with self.explain_errors("write"):
            if not self.is_local:
                with tempfile.NamedTemporaryFile() as spool:
                    yield cast(BinaryIO, spool)
                    spool.flush()
                    self._fs.put_file(spool.name, self._text)
                return
            path = Path(self._text).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
            try:
                with partial.open("w+b") as file:
                    yield file
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete this file, or this folder with all it holds. It need not exist."""
        with self.explain_errors("delete"), suppress(FileNotFoundError):
            if not self.is_local:
                self._fs.rm(self._text, recursive=True)
            elif Path(self._text).is_dir() and not Path(self._text).is_symlink():
                shutil.rmtree(self._text)
            else:
                Path(self._text).unlink()

    def move_to(self, target: Location) -> None:
        """Rename within one file system. An object store copies and deletes."""
        with target.explain_errors("write"):
            if self.is_local:
                Path(self._text).rename(target._text)
            else:
                self._fs.cp_file(self._text, target._text)
                self._fs.rm_file(self._text)

    def zarr_store(self, *, read_only: bool = False) -> Store:
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self._text, read_only=read_only)
        return FsspecStore.from_url(self._text, read_only=read_only)

    @contextmanager
    def explain_errors(self, action: str) -> Iterator[None]:
        """Turn the operating system's errors into messages that name this location."""
        try:
            yield
        except InputError:
            raise
        except OSError as error:
            raise _explained(error, f"Cannot {action} {self}") from error
        except Exception as error:
            if not type(error).__module__.startswith(NETWORK_LIBRARIES):
                raise
            raise RunError(
                f"Cannot {action} {self}: {error}. Check the address and the credentials."
            ) from error


def _explained(error: OSError, failure: str) -> Exception:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(f"{failure}: the disk is full. Free some space or choose another place.")
    if isinstance(error, PermissionError) or error.errno == errno.EROFS:
        return InputError(f"{failure}: permission denied. Check its access rights.")
    if isinstance(error, FileNotFoundError):
        return InputError(f"{failure}: no such file or folder. Check the path.")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{failure}: it is a folder. Name a file.")
    if isinstance(error, NotADirectoryError | FileExistsError):
        return InputError(f"{failure}: part of the path is a file, not a folder. Check the path.")
    if error.errno == errno.ENAMETOOLONG:
        return InputError(f"{failure}: the name is too long. Choose a shorter one.")
    return RunError(f"{failure}: {error.strerror or error}.")
