"""LIBSVM files, parsed by Arrow a chunk at a time."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.cells import quoted
from gatewright.storage.tables.limits import MAX_FEATURES, check_feature_count
from gatewright.storage.tables.matrices import csr
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.readers.files import EachPart, text_chunks
from gatewright.storage.tables.readers.sparse import row_of
from gatewright.storage.tables.schema import Schema
from gatewright.storage.tables.table import Block, Table, numbered_columns
from gatewright.storage.wording import setting

CHUNK_CHARACTERS = 2**22
# So few stay in cache while their digits are gathered.
SCANNED_CHARACTERS = 2**20


class _Chunk(NamedTuple):
    lines: NDArray[np.intp]
    labels: NDArray[np.float64]
    # As in a CSR matrix.
    values: NDArray[np.float64]
    indices: NDArray[np.int64]
    starts: NDArray[np.intp]


def libsvm_opener(
    files: list[Location], options: ShardOptions, schema: Schema | None, each_part: EachPart
) -> Callable[[Location], Table]:
    """Parts share their columns: the training data's, or else all that the parts use."""
    if schema is not None and schema.first_index is not None:
        # Training saw only zeros beyond its last index, which is as if their coefficients were 0.
        indices = range(schema.first_index, schema.first_index + len(schema.columns.names))
        return partial(_table, options, indices, range(indices.start, sys.maxsize))
    first_index, highest = 1, 0
    for low, high in each_part(partial(_index_bounds, options), files):
        first_index, highest = min(first_index, low), max(highest, high)
    if not highest:  # Most likely it is no LIBSVM file, which is better said than "no features".
        next(_chunks(files[0], options, range(MAX_FEATURES + 1)), None)
    width = highest + 1 - first_index if schema is None else len(schema.columns.inputs)
    check_feature_count(width, str(files[0]))
    # Sparse rows seldom have their first feature, so its absence says nothing.
    if schema is not None and schema.is_sparse and first_index == 1 and 0 < highest < width:
        raise InputError(
            f"The indices of {files[0]} may count from 0 or from 1, and the model was not trained "
            "on a LIBSVM file that would tell. Train on one, or give these rows as a matrix."
        )
    indices = range(first_index, first_index + width)
    return partial(_table, options, indices, indices)


def _index_bounds(options: ShardOptions, file: Location) -> Iterator[tuple[int, int]]:
    """From the digits before each colon. Whatever is amiss is named when the rows are parsed."""
    for _, lines in text_chunks(file, options, SCANNED_CHARACTERS):
        content = " ".join(["", *(line.partition("#")[0] for line in lines)]).encode()
        text = np.frombuffer(content, np.uint8)
        places = np.flatnonzero(text == ord(":")) - 1
        # Below "0", the subtraction wraps around.
        digits = text - ord("0")
        places = places[digits[places] < 10]
        indices, goes_on = np.zeros(len(places), np.int64), np.ones(len(places), bool)
        for power in range(len(str(MAX_FEATURES))):
            found = digits.take(places - power, mode="clip")
            if not (goes_on := goes_on & (found < 10)).any():
                break
            indices += (found * goes_on).astype(np.int64) * 10**power
        indices = indices[indices <= MAX_FEATURES]
        yield int(indices.min(initial=1)), int(indices.max(initial=0))


def _table(options: ShardOptions, indices: range, allowed: range, file: Location) -> Table:
    return Table(
        name=str(file),
        columns=numbered_columns(len(indices), indices.start),
        named=False,
        read=partial(_blocks, file, options, indices, allowed),
        has_labels=True,
        unit="line",
        first_index=indices.start,
        is_sparse=True,
    )


def _blocks(
    file: Location, options: ShardOptions, indices: range, allowed: range, *_: Sequence[int]
) -> Iterator[Block]:
    for lines, labels, values, given, starts in _chunks(file, options, allowed):
        beyond, is_kept = None, values != 0
        if (extra := is_kept & (given >= indices.stop)).any():
            ends, found = np.flatnonzero(extra).searchsorted(starts), given[extra].tolist()
            beyond = [found[start:stop] for start, stop in pairwise(ends.tolist())]
            is_kept &= ~extra
        if not is_kept.all():
            kept = np.flatnonzero(is_kept)
            values, given, starts = values[kept], given[kept], kept.searchsorted(starts)
        rows = csr(values, given - indices.start, starts, len(indices))
        yield Block({}, lines.tolist(), labels, beyond=beyond, sparse=rows)


def _chunks(file: Location, options: ShardOptions, indices: range) -> Iterator[_Chunk]:
    for first, lines in text_chunks(file, options, CHUNK_CHARACTERS):
        try:
            chunk = _parse(lines, first)
        except ValueError as error:
            raise _name_bad_line(file, first, lines) from error
        if (outside := (chunk.indices < indices.start) | (chunk.indices >= indices.stop)).any():
            entry = int(outside.argmax())
            line = chunk.lines[row_of(chunk.starts, entry)]
            raise _bad_index(f"{file}, line {line}", chunk.indices[entry], indices)
        if len(chunk.lines):
            yield _ascending(chunk, file)


def _parse(lines: list[str], first: int) -> _Chunk:
    texts = pa.array([line.partition("#")[0].strip() for line in lines], pa.string())
    filled = np.flatnonzero(pc.binary_length(texts).to_numpy())
    words = pc.ascii_split_whitespace(texts.take(filled))
    heads, words = words.offsets.to_numpy(), words.flatten()
    is_pair = ~pc.starts_with(words, "qid:").to_numpy(zero_copy_only=False)
    is_pair[heads[:-1]] = False
    pairs = pc.split_pattern(words.filter(is_pair), ":")
    if (np.diff(pairs.offsets.to_numpy()) != 2).any():
        raise ValueError("a value lacks its index")
    return _Chunk(
        first + filled,
        _numbers(words.take(heads[:-1])),
        _numbers(pc.list_element(pairs, 1)),
        pc.list_element(pairs, 0).cast(pa.int64()).to_numpy(),
        np.append(0, is_pair.cumsum())[heads],
    )


def _numbers(texts: pa.StringArray) -> NDArray[np.float64]:
    numbers: NDArray[np.float64] = texts.cast(pa.float64()).to_numpy()
    return numbers


def _ascending(chunk: _Chunk, file: Location) -> _Chunk:
    """Programs differ on whether the values of a repeated index add up, so that is refused."""
    rows = np.repeat(np.arange(len(chunk.lines)), np.diff(chunk.starts))
    same_row = rows[1:] == rows[:-1]
    if not (same_row & (np.diff(chunk.indices) <= 0)).any():
        return chunk
    order = np.lexsort((chunk.indices, rows))
    indices = chunk.indices[order]
    if (repeated := same_row & (np.diff(indices) == 0)).any():
        entry = repeated.argmax()
        raise InputError(
            f"{file}, line {chunk.lines[rows[entry]]}: index {indices[entry]} has more than one "
            "value. Keep one, or write their sum."
        )
    return chunk._replace(values=chunk.values[order], indices=indices)


def _name_bad_line(file: Location, first: int, lines: list[str]) -> InputError:
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _parse(lines[low:middle], first)
            low = middle
        except ValueError:
            high = middle
    return InputError(
        f"{file}, line {first + low}: {quoted(_bad_word(lines[low]))} is not LIBSVM. "
        "Write a numeric label, then index:value pairs with spaces between them, or pass "
        f"{setting('format', 'text')} for a table."
    )


def _bad_word(line: str) -> str:
    """The line, if it is short enough to be shown whole."""
    label, *pairs = line.split()
    if len(line) <= 40:
        return line
    for word, probe in [(label, label), *((pair, f"0 {pair}") for pair in pairs)]:
        try:
            _parse([probe], 0)
        except ValueError:
            return word
    return line


def _bad_index(place: str, index: int, indices: range) -> InputError:
    if index < 0:
        return InputError(f"{place}: index {index} is negative. Number the features from 1.")
    if index > MAX_FEATURES:
        return InputError(
            f"{place}: index {index} is beyond the limit of {MAX_FEATURES:,} features. "
            "Number the features from 1."
        )
    if index < indices.start:
        return InputError(
            f"{place}: index 0, but the training data starts at 1, so every index may be one too "
            "low. Number the features as in training."
        )
    return InputError(
        f"{place}: index {index} is not among the model's features, {indices[0]} to {indices[-1]}. "
        "Give the features that it was trained on."
    )
