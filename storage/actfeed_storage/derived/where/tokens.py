"""Cuts a filter into tokens, and says what to write in place of other languages' operators."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from actfeed_proto.errors import InvalidArgumentError

_KEYWORDS = ("and", "or", "not", "in", "true", "false")
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_ESCAPE = r"""\\[\\'"nrtxuU]"""
_TOKEN = re.compile(
    rf"""
      (?P<number> (?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS}) (?:[eE][-+]?[0-9]+)? )
    | (?P<name> [^\W\d]\w*(?:\.\w+)* )
    | `(?P<quoted> (?:[^`]|``)++ )`
    | (?P<text> '(?:[^'\\]|{_ESCAPE})*+' | "(?:[^"\\]|{_ESCAPE})*+" )
    | (?P<foreign> \*\* | <> | =[<>] )
    | (?P<symbol> [<>=!]= | // | [-+*/%<>()\[\]{{}},] )
    | (?P<other> \S )
    """,
    re.VERBOSE,
)
_ADVICE = {
    "&": "write 'and'",
    "|": "write 'or'",
    "~": "write 'not'",
    "!": "write 'not'",
    "=": "write '==' to compare",
    "<>": "write '!='",
    "=<": "write '<='",
    "=>": "write '>='",
    "`": "put a name between two backquotes",
    **dict.fromkeys(["**", "^"], "multiply instead, as in x * x"),
    **dict.fromkeys("'\"", "close the quotes, and double any backslash in them"),
}


class Token(NamedTuple):
    kind: Literal["number", "name", "quoted", "text", "symbol", "end"]
    """Keywords count as symbols, in lower case."""
    text: str
    start: int


def tokenize(expression: str) -> Iterator[Token]:
    for match in _TOKEN.finditer(expression):
        kind, text, start = match.lastgroup, match.group(), match.start()
        if kind == "number":
            yield Token("number", text, start)
        elif kind == "quoted":
            yield Token("quoted", text[1:-1].replace("``", "`"), start)
        elif kind == "text":
            yield Token("text", _unquoted(expression, text, start), start)
        elif kind == "symbol" or text.lower() in _KEYWORDS:
            yield Token("symbol", text.lower(), start)
        elif kind == "name":
            yield Token("name", text, start)
        else:
            advice = _ADVICE.get(text, "if it is part of a name, put the name in `backquotes`")
            raise refusal(expression, start, f"{text!r} is not an operator; {advice}")
    yield Token("end", "", len(expression))


def _unquoted(expression: str, literal: str, start: int) -> str:
    """Python's own spelling, so that `f"lang == {name!r}"` is right for any name."""
    with contextlib.suppress(SyntaxError, ValueError):
        return str(ast.literal_eval(literal))
    raise refusal(expression, start, "this text is malformed; write it as Python's repr() does")


def refusal(expression: str, start: int, fault: str) -> InvalidArgumentError:
    first = max(0, start - 60)
    excerpt = "..." * (first > 0) + expression[first : start + 60]
    excerpt += "..." * (start + 60 < len(expression))
    return InvalidArgumentError(f"in the filter {excerpt!r}, at character {start + 1:,}: {fault}")
