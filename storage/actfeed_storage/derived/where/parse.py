"""Parses a filter into a small, typed tree. Precedence is Python's, and nothing is executed."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from actfeed_proto.errors import InvalidArgumentError, LimitError, NotFoundError
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import is_float
from actfeed_storage.derived.where.tokens import Token, refusal, tokenize
from actfeed_storage.format.arrays import ROW_ID, ArrayInfo

MAX_LENGTH = 65_536
MAX_DEPTH = 50
MAX_TERMS = 1000
MAX_COLUMNS = 32
MAX_QUANTILES = 32
INTEGER_BITS = 128

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _SIGN = range(1, 8)
_PRECEDENCE = {
    "or": _OR,
    "and": _AND,
    **dict.fromkeys((*COMPARISONS, "in", "not"), _COMPARE),
    **dict.fromkeys(("+", "-"), _SUM),
    **dict.fromkeys(("*", "/", "//", "%"), _PRODUCT),
}
_FUNCTIONS = ("abs", "hash", "median", "quantile")
_CLOSING = {"(": ")", "[": "]", "{": "}"}

Kind = Literal["bool", "int", "float"]
Number = int | float


@dataclass(eq=False)
class Node:
    """An operator, a function, "column" or "number". Equal filters have equal `repr`s.

    A name is "text" only until its comparison has been parsed, and is then its code.
    """

    op: str
    kind: Kind
    operands: tuple["Node", ...] = ()
    name: str = ""
    numbers: tuple[Number, ...] = ()
    """A literal's value, a hash's seed, a quantile's level, or the members of a list."""
    depth: int = field(init=False, repr=False)
    terms: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((operand.depth for operand in self.operands), default=0)
        self.terms = 1 + sum(operand.terms for operand in self.operands)
        _limit(self.depth, MAX_DEPTH, "levels of nesting")
        _limit(self.terms, MAX_TERMS, "terms")

    def walk(self) -> Iterator["Node"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


class Schema(NamedTuple):
    """What a filter may name. The fields are as in a `Store`."""

    arrays: Mapping[str, ArrayInfo]
    names: Mapping[str, Sequence[str]]
    open_names: Collection[str]


class Parsed(NamedTuple):
    tree: Node
    columns: list[ArrayInfo]
    """The stored ones that it names."""
    unmet: str
    """Describes the first name that no row has had so far, though a later one may. Or empty."""


def parse(schema: Schema, expression: str) -> Parsed:
    if not isinstance(expression, str) or not expression.strip():
        raise InvalidArgumentError(
            f"the filter is {'empty' if isinstance(expression, str) else 'not text'}; "
            "give a condition such as 'position > 0'"
        )
    _limit(len(expression), MAX_LENGTH, "characters")
    parser = _Parser(schema, expression)
    tree = parser.whole()
    return Parsed(tree, [parser.columns[name] for name in sorted(parser.columns)], parser.unmet)


def is_column(info: ArrayInfo) -> bool:
    return math.prod(info.row_shape) == 1


class _Parser:
    def __init__(self, schema: Schema, expression: str) -> None:
        self.columns: dict[str, ArrayInfo] = {}
        self.unmet = ""
        self._schema = schema
        self._texts: dict[Node, Token] = {}
        self._codes: dict[str, dict[str, int]] = {}
        self._quantiles: set[tuple[str, Number]] = set()
        self._text = expression
        self._tokens = tokenize(expression)
        self._next = next(self._tokens)
        self._nesting = 0

    def whole(self) -> Node:
        first = self._next
        tree = self._expression(_OR)
        if self._next.kind != "end":
            raise self._unexpected("an operator")
        if text := next((node for node in tree.walk() if node in self._texts), None):
            raise self._misplaced(self._texts[text])
        return self._checked_condition(tree, first)

    def _expression(self, least: int) -> Node:
        """Everything ahead whose operators bind at least as tightly as `least`."""
        self._nesting += 1
        _limit(self._nesting, MAX_DEPTH, "levels of nesting")
        first = self._next
        node = self._operand(least)
        while (level := self._precedence()) >= least:
            if level == _COMPARE:
                node = self._comparisons(node)
            elif level > _COMPARE:
                node = self._arithmetic(node, level)
            else:
                op, terms = self._next.text, [self._checked_condition(node, first)]
                while self._accept(op):
                    terms.append(self._condition(level + 1))
                    _limit(len(terms), MAX_TERMS, "terms")
                node = Node(op, "bool", tuple(terms))
        self._nesting -= 1
        return node

    def _comparisons(self, left: Node) -> Node:
        """`a < b < c` is `a < b and b < c`."""
        links = []
        while self._precedence() == _COMPARE:
            op = self._take().text
            if op in COMPARISONS:
                right = self._expression(_SUM)
                links.append(self._comparison(op, left, right))
                left = right
                _limit(len(links), MAX_TERMS, "terms")
                continue
            if op == "not":
                self._expect("in")
            member = Node("in", "bool", (left,), numbers=self._list(left))
            links.append(Node("not", "bool", (member,)) if op == "not" else member)
            if self._precedence() >= _COMPARE:
                raise self._unexpected("'and' or 'or' after a list")
        return links[0] if len(links) == 1 else Node("and", "bool", tuple(links))

    def _comparison(self, op: str, left: Node, right: Node) -> Node:
        for column, text in ((left, right), (right, left)):
            if op in ("==", "!=") and text in self._texts:
                codes = self._coded(column, self._texts[text])
                member = Node("in", "bool", (column,), numbers=codes)
                return member if op == "==" else Node("not", "bool", (member,))
        return Node(op, "bool", (left, right))

    def _coded(self, column: Node, text: Token) -> tuple[int, ...]:
        """The code of that name, or none if a later row may be the first to have it."""
        names = self._schema.names.get(column.name) if column.op == "column" else None
        if names is None:
            raise self._misplaced(text)
        if column.name not in self._codes:
            self._codes[column.name] = {name: code for code, name in enumerate(names)}
        if text.text in (codes := self._codes[column.name]):
            return (codes[text.text],)
        fault = f"column {column.name!r} has no value named {text.text[:200]!r}"
        if column.name not in self._schema.open_names:
            raise NotFoundError(f"{fault}; its names are {listing(names)}")
        self.unmet = self.unmet or f"{fault} so far; its names are {listing(names)}"
        return ()

    def _misplaced(self, text: Token) -> InvalidArgumentError:
        named = listing(self._schema.names) if self._schema.names else "there are none here"
        return self._refusal(
            text,
            f"text goes only with ==, != or in, beside a column that has named values ({named}); "
            "if this is a column's own name, put it in `backquotes`",
        )

    def _arithmetic(self, left: Node, level: int) -> Node:
        sign = self._take()
        right = self._expression(level + 1)
        if sign.text in ("/", "//", "%") and right.op == "number" and not right.numbers[0]:
            raise self._refusal(sign, "this divides by zero; use another divisor")
        fractional = sign.text == "/" or "float" in (left.kind, right.kind)
        return Node(sign.text, "float" if fractional else "int", (left, right))

    def _operand(self, least: int) -> Node:
        token = self._next
        if least <= _NOT and self._accept("not"):
            return Node("not", "bool", (self._condition(_NOT),))
        if self._accept("-"):
            return _numeric("negate", self._expression(_SIGN))
        if self._accept("+"):
            return self._expression(_SIGN)
        if self._accept("("):
            inner = self._expression(_OR)
            self._expect(")")
            return inner
        if token.kind == "text":
            text = Node("text", "int")
            self._texts[text] = self._take()
            return text
        if token.kind in ("name", "quoted"):
            self._take()
            is_call = token.kind == "name" and self._accept("(")
            return self._call(token) if is_call else self._column(token.text)
        value = self._number("a column, a number or '('")
        if token.kind == "symbol":
            return Node("number", "bool", numbers=(value,))
        return Node("number", "int" if isinstance(value, int) else "float", numbers=(value,))

    def _call(self, function: Token) -> Node:
        if function.text not in _FUNCTIONS:
            known = f"{', '.join(_FUNCTIONS[:-1])} or {_FUNCTIONS[-1]}"
            raise self._refusal(
                function, f"there is no function {function.text[:50]!r}; use {known}"
            )
        first = self._next
        argument = self._expression(_OR)
        if function.text == "abs":
            node = _numeric("abs", argument)
        elif function.text != "hash":
            if argument.op != "column" or argument.name == ROW_ID:
                fault = f"{function.text} takes a stored column; give just its name"
                raise self._refusal(first, fault)
            level = 0.5 if function.text == "median" else self._level()
            node = Node("quantile", "float", name=argument.name, numbers=(level,))
            self._quantiles.add((argument.name, level))
            _limit(len(self._quantiles), MAX_QUANTILES, "medians and quantiles")
        else:
            seed = self._signed("a whole number as the seed") if self._accept(",") else 0
            if argument.kind == "float" or isinstance(seed, float):
                raise self._refusal(first, "hash takes whole numbers; write hash(doc, 1), say")
            node = Node("hash", "float", (argument,), numbers=(seed,))
        self._expect(")")
        return node

    def _level(self) -> float:
        self._expect(",")
        token = self._next
        if not 0 <= (level := self._signed("a number from 0 to 1")) <= 1:
            raise self._refusal(token, "a quantile lies from 0 to 1; write 0.99 for 99%")
        return float(level)

    def _column(self, name: str) -> Node:
        if name == ROW_ID:
            return Node("column", "int", name=name)
        info = self._schema.arrays.get(name)
        if info is None or not is_column(info):
            names = [array.name for array in self._schema.arrays.values() if is_column(array)]
            remedy = f"the columns are {listing([*names, ROW_ID])}"
            if info:
                raise InvalidArgumentError(
                    f"the filter names {name!r}, whose rows have shape {list(info.row_shape)}, "
                    f"but it needs one number a row; {remedy}"
                )
            if any(name in named for named in self._schema.names.values()):
                remedy += f" (put a value's name in quotes, as in {name[:200]!r})"
            elif not all(letter.isalnum() for letter in "".join(names) if letter not in "._"):
                remedy += " (put a name with spaces or signs in `backquotes`)"
            raise NotFoundError(f"the filter names {name[:200]!r}, which the store lacks; {remedy}")
        self.columns[name] = info
        _limit(len(self.columns), MAX_COLUMNS, "columns")
        if info.dtype == "bool":
            return Node("column", "bool", name=name)
        return Node("column", "float" if is_float(info.dtype) else "int", name=name)

    def _list(self, tested: Node) -> tuple[Number, ...]:
        opening = self._next
        if opening.kind != "symbol" or opening.text not in _CLOSING:
            raise self._unexpected("a list such as [1, 2]")
        closing, members = _CLOSING[self._take().text], set[Number]()
        while not self._accept(closing):
            if self._next.kind == "text":
                members.update(self._coded(tested, self._take()))
            else:
                members.add(self._signed(f"a number or {closing!r}"))
            if not self._accept(","):
                self._expect(closing)
                break
        return tuple(sorted(members))

    def _signed(self, wanted: str) -> Number:
        return -self._number(wanted) if self._accept("-") else self._number(wanted)

    def _number(self, wanted: str) -> Number:
        for value, word in enumerate(("false", "true")):
            if self._accept(word):
                return value
        if self._next.kind != "number":
            raise self._unexpected(wanted)
        token = self._take()
        digits = token.text.replace("_", "")
        if not digits.isdigit():
            return float(digits)
        if len(digits) > INTEGER_BITS or int(digits) >> INTEGER_BITS:
            raise self._refusal(token, f"this integer passes {INTEGER_BITS} bits; add '.0' to it")
        return int(digits)

    def _condition(self, least: int) -> Node:
        first = self._next
        return self._checked_condition(self._expression(least), first)

    def _checked_condition(self, node: Node, first: Token) -> Node:
        if node in self._texts:
            raise self._misplaced(self._texts[node])
        if node.kind != "bool":
            raise self._refusal(
                first, "this is a number where a condition is needed; compare it, as in 'x != 0'"
            )
        return node

    def _precedence(self) -> int:
        return _PRECEDENCE.get(self._next.text, 0) if self._next.kind == "symbol" else 0

    def _take(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _accept(self, symbol: str) -> bool:
        return self._next[:2] == ("symbol", symbol) and bool(self._take())

    def _expect(self, symbol: str) -> None:
        if not self._accept(symbol):
            raise self._unexpected(repr(symbol))

    def _unexpected(self, wanted: str) -> InvalidArgumentError:
        found = "the end" if self._next.kind == "end" else repr(self._next.text[:50])
        return self._refusal(self._next, f"expected {wanted}, but found {found}")

    def _refusal(self, token: Token, fault: str) -> InvalidArgumentError:
        return refusal(self._text, token.start, fault)


def _numeric(op: str, operand: Node) -> Node:
    return Node(op, "float" if operand.kind == "float" else "int", (operand,))


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise LimitError(
            f"the filter has more than the limit of {most:,} {what}; simplify it, "
            "or work out the rows yourself and give them to a Feed as subset="
        )
