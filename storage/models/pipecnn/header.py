"""The integer arrays of a C header, with comments, macros and conditional blocks taken as in C."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gatewright.storage.errors import InputError

MOST_BYTES = 1 << 20
LONGEST_EXPRESSION = 400

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)\s*(.*)")
_DEFINED = re.compile(r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))")
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_NUMBER = re.compile(r"\b(0[xX][0-9a-fA-F]+|\d+)[uUlL]*\b")
_DECLARATION = re.compile(r"\b(\w+)\s*(?:\[[^\][]*\]\s*){1,2}=?\s*(?=\{)")
_PIECE = re.compile(r"[{},;]|[^{},;\s][^{},;]*")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.not_,  # Stands in for C's `!`, which binds as tightly.
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Row:
    """The numbers between one pair of innermost braces."""

    line: int
    values: tuple[int, ...]


@dataclass
class _Block:
    """An open #if."""

    line: int
    is_active: bool
    is_settled: bool
    """Whether no later branch can be taken."""


class Header:
    """`defined` are macros that the compiler or an included file would have set."""

    def __init__(self, text: str, source: str, defined: Sequence[str] = ()) -> None:
        self.source = source
        self.switches: list[str] = []
        """The undefined macros that conditions ask about."""
        self._macros = dict.fromkeys(defined, "1")
        self._code = "\n".join(self._active_lines(self._without_comments(text)))

    def has(self, name: str) -> bool:
        return any(found[1] == name for found in _DECLARATION.finditer(self._code))

    def rows(self, name: str) -> list[Row]:
        """An array of one axis is a single row."""
        starts = [found.end() for found in _DECLARATION.finditer(self._code) if found[1] == name]
        if not starts:
            raise InputError(
                f"{self.source} has no {name} outside comments and disabled blocks. Enable one."
            )
        if len(starts) > 1:
            lines = " and ".join(str(self._line_at(start)) for start in starts[:2])
            raise InputError(
                f"{self.source} defines {name} twice, on lines {lines}. Comment one out."
            )
        return list(self._read_rows(name, starts[0]))

    def _read_rows(self, name: str, start: int) -> Iterator[Row]:
        depth, line, at = 0, self._line_at(start), start
        first_line = line
        values: list[int] = []
        previous = ","
        for found in _PIECE.finditer(self._code, start):
            piece = found[0]
            line, at = line + self._code.count("\n", at, found.start()), found.start()
            is_misplaced = previous not in "{," if piece not in ",}" else piece == "," == previous
            if piece == ";" or is_misplaced or (piece == "{" and values):
                raise self._error(line, f"a comma or a brace is missing or misplaced in {name}")
            if piece == "{":
                depth, first_line = depth + 1, line
            elif piece == "}":
                if values:
                    yield Row(first_line, tuple(values))
                depth, values = depth - 1, []
                if depth == 0:
                    return
            elif piece != ",":
                values.append(self._evaluate(piece, line))
            previous = piece
        raise self._error(self._line_at(start), f"the braces of {name} are never closed")

    def _without_comments(self, text: str) -> str:
        def blank(found: re.Match[str]) -> str:
            if found[0].startswith("/*") and not found[0][2:].endswith("*/"):
                line = text.count("\n", 0, found.start()) + 1
                raise self._error(line, "this comment is never closed")
            return " " + "\n" * found[0].count("\n")

        return _COMMENT.sub(blank, text)

    def _active_lines(self, text: str) -> Iterator[str]:
        """Every other line is left empty, so that lines keep their numbers."""
        blocks: list[_Block] = []
        for number, line in enumerate(text.split("\n"), 1):
            directive = _DIRECTIVE.fullmatch(line)
            if directive:
                self._obey(directive[1], directive[2].strip(), number, blocks)
            is_code = not directive and (not blocks or blocks[-1].is_active)
            yield self._expand(line, number) if is_code else ""
        if blocks:
            raise self._error(blocks[-1].line, "this #if has no #endif")

    def _obey(self, word: str, rest: str, line: int, blocks: list[_Block]) -> None:
        is_active = not blocks or blocks[-1].is_active
        if word in ("if", "ifdef", "ifndef"):
            prefix = {"if": "", "ifdef": "defined ", "ifndef": "!defined "}[word]
            holds = is_active and self._holds(prefix + rest, line)
            blocks.append(_Block(line, holds, holds or not is_active))
        elif word in ("elif", "else", "endif") and not blocks:
            raise self._error(line, f"this #{word} has no #if")
        elif word == "endif":
            blocks.pop()
        elif word in ("elif", "else"):
            block = blocks[-1]
            block.is_active = not block.is_settled and (word == "else" or self._holds(rest, line))
            block.is_settled |= block.is_active
        elif word in ("define", "undef") and is_active and (name := _NAME.match(rest)):
            self._macros.pop(name[0], None)
            if word == "define":
                self._macros[name[0]] = rest[name.end() :]

    def _holds(self, condition: str, line: int) -> bool:
        asked = set(_NAME.findall(condition)) - {"defined", *self._macros, *self.switches}
        self.switches += sorted(asked)
        condition = _DEFINED.sub(lambda m: str(int((m[1] or m[2]) in self._macros)), condition)
        return bool(self._evaluate(_NAME.sub("0", self._expand(condition, line)), line))

    def _expand(self, text: str, line: int) -> str:
        limit = len(text) + MOST_BYTES // 100
        for _ in range(len(self._macros) + 1):
            expanded = _NAME.sub(lambda name: self._macros.get(name[0], name[0]), text)
            if expanded == text:
                return text
            if len(text := expanded) > limit:
                break
        raise self._error(line, "a macro here expands without end")

    def _evaluate(self, expression: str, line: int) -> int:
        shown = " ".join(expression.split())
        try:
            python = _NUMBER.sub(lambda number: str(_integer(number[1])), shown)
            python = re.sub("!(?!=)", "~", python).replace("&&", " and ").replace("||", " or ")
            if len(python) > LONGEST_EXPRESSION:
                raise ValueError(python)
            return _value_of(ast.parse(python, mode="eval").body)
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            raise self._error(line, f"{shown[:40]!r} is not a whole number") from None

    def _line_at(self, position: int) -> int:
        return self._code.count("\n", 0, position) + 1

    def _error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.source}, line {line}: {cause}. Correct the header.")


def _integer(digits: str) -> int:
    is_octal = digits.startswith("0") and digits.isdecimal()
    return int(digits, 8 if is_octal else 0)


def _value_of(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp():
            return int(_OPERATORS[type(node.op)](_value_of(node.operand)))
        case ast.BinOp():
            return int(_OPERATORS[type(node.op)](_value_of(node.left), _value_of(node.right)))
        case ast.Compare(ops=[comparison], comparators=[right]):
            return int(_OPERATORS[type(comparison)](_value_of(node.left), _value_of(right)))
        case ast.BoolOp():
            return int((all if isinstance(node.op, ast.And) else any)(map(_value_of, node.values)))
    raise ValueError(ast.dump(node))
