"""The rule for replacing an output.

An output appears whole or not at all. Overwriting never deletes a source or a folder that is not
the same kind of output, and the old output stays until the new one is complete.
"""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gatewright.storage.errors import InputError, OutputExistsError
from gatewright.storage.locations import Location

# Lies in a folder while it is being written, and names the process that writes it.
UNFINISHED = ".gatewright-unfinished"


def check_output_file(
    target: Location, *, overwrite: bool, sources: Iterable[Location] = ()
) -> None:
    """Raise unless `target.writing()` may go ahead."""
    _refuse_sources(target, sources)
    if target.is_folder():
        raise InputError(f"{target} is a folder. Name a file to write.")
    if target.exists() and not overwrite:
        raise _already_exists(target)


def check_output_folder(
    target: Location, *, manifest: str, kind: str, overwrite: bool, sources: Iterable[Location] = ()
) -> None:
    """Raise unless `writing_folder` may go ahead. A `kind` is known by its `manifest` file."""
    _refuse_sources(target, sources)
    if not target.exists():
        return
    if (target / manifest).exists():
        if not overwrite:
            raise _already_exists(target)
    elif (target / UNFINISHED).exists():
        refuse_live_writer(target)
    elif not target.is_folder() or target.children():
        raise OutputExistsError(
            f"{target} already exists and is not a Gatewright {kind}, so it is never overwritten. "
            "Choose another place, or delete it yourself."
        )


@contextmanager
def writing_folder(
    target: Location, *, manifest: str, kind: str, overwrite: bool, sources: Iterable[Location] = ()
) -> Iterator[Location]:
    """Yield an empty folder that ends up at `target`. Write `manifest` into it last.

    What a killed process left behind is replaced without `overwrite`.
    """
    check_output_folder(target, manifest=manifest, kind=kind, overwrite=overwrite, sources=sources)
    if target.is_local:
        target = Location(Path(str(target)).resolve())
    replacing = (target / manifest).exists()
    folder = target.parent / f".{target.name}.gatewright-new" if replacing else target
    existed = folder == target and target.exists()
    if (folder / UNFINISHED).exists():
        refuse_live_writer(folder)
    _empty(folder)
    try:
        mark_unfinished(folder)
        with target.explain_errors("write"):
            yield folder
    except BaseException:
        _empty(folder)
        if not existed:
            folder.remove()
        raise
    (folder / UNFINISHED).remove()
    if replacing:
        _swap(folder, target, manifest)


def _swap(new: Location, target: Location, manifest: str) -> None:
    if target.is_local:
        old = target.parent / f".{target.name}.gatewright-old"
        old.remove()
        target.move_to(old)
        new.move_to(target)
        old.remove()
        return
    # An object store cannot rename a folder, so the manifest goes first and comes back last.
    mark_unfinished(target)
    (target / manifest).remove()
    _empty(target, keep_mark=True)
    for file in sorted(new.files(), key=lambda file: file == new / manifest):
        file.move_to(target / str(file).removeprefix(f"{new}/"))
    (target / UNFINISHED).remove()
    new.remove()


def _empty(folder: Location, *, keep_mark: bool = False) -> None:
    if not folder.is_folder():
        return
    for child in folder.children():
        if child.name != UNFINISHED:
            child.remove()
    if not keep_mark:
        (folder / UNFINISHED).remove()


def mark_unfinished(folder: Location) -> None:
    (folder / UNFINISHED).write_bytes(f"{socket.gethostname()} {os.getpid()}".encode())


def refuse_live_writer(folder: Location) -> None:
    import psutil

    host, _, process = (folder / UNFINISHED).read_bytes().decode().rpartition(" ")
    # In a restarted container, this process may have the id of the one that was killed.
    another = process.isdigit() and int(process) != os.getpid()
    if host == socket.gethostname() and another and psutil.pid_exists(int(process)):
        raise OutputExistsError(
            f"{folder} is being written by process {process}. Wait for it, or choose another place."
        )


def _refuse_sources(target: Location, sources: Iterable[Location]) -> None:
    for source in sources:
        if target.contains(source):
            raise InputError(
                f"Writing {target} would destroy the input {source}. Choose another place."
            )


def _already_exists(target: Location) -> OutputExistsError:
    return OutputExistsError(f"{target} already exists. Pass --overwrite to replace it.")
