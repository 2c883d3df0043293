"""Finding the files of a source, opening them, and telling their kind from their first bytes."""

import bz2
import glob
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.limits import MAX_LINE_CHARACTERS
from gatewright.storage.tables.options import Format, ShardOptions
from gatewright.storage.wording import setting

SIGNATURES: dict[Format, bytes] = {
    "parquet": rb"PAR1",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "npz": rb"PK(\x03\x04|\x05\x06)",
    "npy": rb"\x93NUMPY",
    "idx": rb"\x00\x00[\x08\x09\x0b-\x0e][\x01-\x08]",
}
WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
LIBSVM_ROW = re.compile(r"[ \t]*[^\s#:,;]+([ \t]+(qid|-?\d+):[^\s:,;]+)+[ \t]*(#.*)?$")
DAT_ROW = re.compile(r"[-+.\deE ,()\[\]=]+")
SPARK_ROW = re.compile(r"\s*\(.*\[")
WILDCARD = re.compile(r"[*?\[]")
# Spark and others leave _SUCCESS and .crc files beside the parts, and Excel ~$book.xlsx.
# _kind=a/ is a partition.
BOOKKEEPING = re.compile(r"/(\.|~\$|_[^/=]*(/|$))")

PartReader = Callable[[Location], Iterator[Any]]
# Gives what `in_turn` gives, and may send the reader to other processes to get it sooner.
EachPart = Callable[[PartReader, Sequence[Location]], Generator[Any, None, None]]
# Gives the results of Dask's delayed tasks in their order.
RunTasks = Callable[[Sequence[Any]], Generator[Any, None, None]]


def in_turn(read: PartReader, files: Sequence[Location]) -> Generator[Any, None, None]:
    for file in files:
        yield from read(file)


def find_parts(source: Location) -> list[Location]:
    """The file itself, or the files of a folder or pattern with part-2 before part-10."""
    if source.is_folder():
        inside = {file: str(file).removeprefix(str(source)) for file in source.files()}
        files = [file for file, path in inside.items() if not BOOKKEEPING.search(path)]
    elif (root := literal_root(source)) != source:
        pattern = Location(glob.escape(str(root)) + str(source).removeprefix(str(root)))
        matches = [file for file in pattern.glob() if not BOOKKEEPING.match(f"/{file.name}")]
        files = [part for match in matches for part in find_parts(match)]
    else:
        return [source]
    if not files:
        raise InputError(f"Found no data files in {source}. Check the path.")
    return sorted(files, key=_natural_order)


def literal_root(source: Location) -> Location:
    """What is left without the pattern. A name that exists as it is written is no pattern."""
    while WILDCARD.search(str(source)) and not source.exists():
        source = source.parent
    return source


def _natural_order(file: Location) -> list[str]:
    return [
        piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(file))
    ]


@contextmanager
def open_bytes(file: Location) -> Iterator[BinaryIO]:
    """The file's content, decompressed if it is gzip, bzip2 or xz."""
    if (path := file.local_path) and (path.is_fifo() or path.is_char_device()):
        raise InputError(f"{file} is a pipe or device, which cannot be reread. Save it to a file.")
    with file.explain_errors("read"), file.open() as raw:
        start = raw.read(10)
        raw.seek(0)
        try:
            if start.startswith(b"\x1f\x8b"):
                yield cast(BinaryIO, gzip.open(raw))  # noqa: SIM115
            elif re.match(rb"BZh\d1AY&SY", start):
                yield cast(BinaryIO, bz2.open(raw))  # noqa: SIM115
            elif start.startswith(b"\xfd7zXZ"):
                yield cast(BinaryIO, lzma.open(raw))  # noqa: SIM115
            else:
                yield raw
        except ValueError as error:
            if "range requests" not in str(error):
                raise
            raise InputError(
                f"The server of {file} cannot send parts of it. Download it."
            ) from error
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if isinstance(error, OSError) and (error.errno or isinstance(error, ConnectionError)):
                raise
            raise damaged(file, error) from error


def damaged(file: Location, cause: object) -> InputError:
    detail = str(cause).partition("\n")[0].rstrip(".")
    return InputError(f"{file} is cut short or corrupt ({detail}). Copy or export it again.")


def text_chunks(
    file: Location, options: ShardOptions, size: int
) -> Iterator[tuple[int, list[str]]]:
    """The lines after --skip-rows, about `size` characters at a time, with the first's number."""
    number = 1
    with open_bytes(file) as raw, io.TextIOWrapper(raw, encoding=options.encoding) as stream:
        while text := _read_whole_rows(stream, size, file, number):
            lines = text.removeprefix("\ufeff").removesuffix("\n").split("\n")
            skipped = max(options.skip_rows - number + 1, 0)
            if skipped < len(lines):
                yield number + skipped, lines[skipped:]
            number += len(lines)


def _read_whole_rows(stream: io.TextIOWrapper, size: int, file: Location, number: int) -> str:
    try:
        text = stream.read(size) + stream.readline(MAX_LINE_CHARACTERS + 1)
        if len(text.removesuffix("\n").rpartition("\n")[2]) > MAX_LINE_CHARACTERS:
            line = number + text.count("\n", 0, -1)
            raise InputError(
                f"{file}, line {line}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Check that this is a table with a row on each line."
            )
        # A quoted cell may hold line breaks, so go on to the line that closes it.
        if text.count('"') % 2:
            rest = ""
            while len(rest) < MAX_LINE_CHARACTERS and (
                more := stream.readline(MAX_LINE_CHARACTERS)
            ):
                rest += more
                if more.count('"') % 2:
                    break
            text += rest
    except UnicodeError as error:
        raise _wrong_encoding(file, stream.encoding) from error
    if "\0" in text:
        # UTF-16 has one beside each line break, and other files begin with bytes of their own.
        if number == 1 and "\0" in text[: text.find("\n") + 2 or None]:
            raise _wrong_encoding(file, stream.encoding)
        line = number + text.count("\n", 0, text.index("\0"))
        raise InputError(
            f"{file}, line {line}: it has a NUL character. Remove it, or give the table as "
            "Parquet. If the file is damaged, copy or export it again."
        )
    return text


def _wrong_encoding(file: Location, encoding: str) -> InputError:
    return InputError(
        f"{file} is not {encoding} text. If it is a text table, name its encoding, "
        f"such as {setting('encoding', 'cp1252')} or {setting('encoding', 'utf-16')}; otherwise "
        "save it as CSV."
    )


def binary_format(file: Location) -> Format | None:
    with open_bytes(file) as stream:
        start = stream.read(8)
        kind = next((kind for kind, magic in SIGNATURES.items() if re.match(magic, start)), None)
        if kind == "npz" and WORKBOOK_MEMBERS.intersection(zipfile.ZipFile(stream).namelist()):
            return "workbook"
    return kind


def file_format(file: Location, options: ShardOptions) -> Format | None:
    """The kind of a file, or None if it holds nothing."""
    if kind := binary_format(file):
        return options.format or kind
    for _, lines in text_chunks(file, options, 2**16):
        rows = [line for line in lines if line.strip() and not line.startswith("#")][:100]
        if rows:
            return options.format or _text_format(file, rows, options)
    return None


def _text_format(file: Location, rows: list[str], options: ShardOptions) -> Format:
    # A LIBSVM row of zeros is its label alone.
    with_values = [row for row in rows if len(row.split(maxsplit=1)) > 1]
    if any(LIBSVM_ROW.match(row) for row in with_values[:5]):
        return "libsvm"
    if options.decimal == "," or options.delimiter is not None:
        return "text"
    # Other programs name any table .dat, so InAccel's rows are known by holding only numbers.
    is_dat = re.search(r"\.dat(\.\w+)?$", file.name.lower()) or SPARK_ROW.match(rows[0])
    return "dat" if is_dat and DAT_ROW.fullmatch(rows[0]) else "text"
