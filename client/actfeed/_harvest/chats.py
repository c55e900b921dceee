"""Renders a chat with the tokenizer's template, and finds whose words each token is."""

import contextlib
import datetime
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actfeed._core.arguments import warn
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array

ROLE = "role"
TEMPLATE, PLAIN = "template", "text"
ROLES = (TEMPLATE, "system", "user", "assistant")
"""These have the same codes in every store. Other roles get theirs as they appear."""

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WORDS = ("content", "reasoning_content", "thinking", "reasoning")
# Unicode keeps these noncharacters for a program's own use, so no text should hold them.
_MARK, _MARKS = "\ufdd0{}\ufdd1", re.compile("\ufdd0([0-9]+)\ufdd1")
_TAG = re.compile(r"<[^<>\s'\"]+>")
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

Message = dict[str, Any]


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[str, int, int]]
    """The role, start and stop of each message's words in the text."""

    def roles(self, offsets: Sequence[tuple[int, int]]) -> tuple[list[str], Array]:
        """Names, and the place among them of each token's role, given its characters.

        A token that joins a message's words to the template's, such as a space, is the message's.
        """
        names = list(dict.fromkeys([TEMPLATE, *(role for role, _, _ in self.spans)]))
        of_character = np.zeros(len(self.text) + 1, np.int32)
        for role, start, stop in self.spans:
            of_character[start:stop] = names.index(role)
        starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
        # Some tokenizers leave a token's spaces out of its offsets, and so leave some empty.
        lasts = np.maximum(stops - 1, 0)
        first, last = of_character[np.minimum(starts, lasts)], of_character[lasts]
        return names, np.where(last, last, first)


class _Said(NamedTuple):
    """Words of one message. They are rendered between the marks `2 * n` and `2 * n + 1`."""

    role: str
    words: str
    before: str
    after: str
    """The spaces around them, which a template may trim."""


class ChatTemplate:
    """That of one tokenizer.

    Attributes:
        today: The date that the template is told. It must not change while a store is written.
        is_dated: Whether the template asks for it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.today = datetime.date.today()
        source = str(getattr(tokenizer, "chat_template", ""))
        self.is_dated = "strftime_now" in source
        tags = "|".join(map(re.escape, sorted(set(_TAG.findall(source))))) or "(?!)"
        self._tags = re.compile(f"({tags})")
        self._warned = False

    def render(self, where: str, chat: Sequence[Any], tools: Any) -> Rendered:
        """The chat is rendered again with marks around its words, to see where they went.

        Searching for the words would not do: a user's "system" is in the template too.
        """
        self._check_tokenizer(where)
        messages = [_message(f"{where}, message {n}", each) for n, each in enumerate(chat, 1)]
        tools = _tools(where, tools)
        said: list[_Said] = []
        marked = [self._marked(message, said) for message in messages]
        shown = self._apply(where, marked, tools)
        if said and not _MARKS.search(shown):
            # The templates of some models that see images read only lists of parts.
            with contextlib.suppress(InvalidArgumentError):
                if _MARKS.search(other := self._apply(where, _in_parts(marked), tools)):
                    messages, shown = _in_parts(messages), other
        text = self._apply(where, messages, tools)
        spans = list(_spans(where, text, shown, said))
        lost = {each.role for each in said} - {role for role, _, _ in spans}
        if lost and not self._warned:
            self._warned = True
            warn(f"the chat template leaves out what {min(lost)!r} says, first in {where}")
        return Rendered(text, spans)

    def _marked(self, message: Message, said: list[_Said]) -> Message:
        """A template may act on its own tags in a message, such as <think>, so they stay bare."""
        marked = dict(message)
        for key in _WORDS:
            if not isinstance(message.get(key), str):
                continue
            parts = self._tags.split(message[key])
            for place in range(0, len(parts), 2):
                if words := parts[place].strip():
                    before, _, after = parts[place].partition(words)
                    start, end = (_MARK.format(2 * len(said) + side) for side in (0, 1))
                    parts[place] = before + start + words + end + after
                    is_first, is_last = place == 0, place == len(parts) - 1
                    said.append(_Said(message["role"], words, before * is_first, after * is_last))
            marked[key] = "".join(parts)
        return marked

    def _check_tokenizer(self, where: str) -> None:
        if not getattr(self._tokenizer, "chat_template", None):
            fault = "the tokenizer has no chat template"
        elif not getattr(self._tokenizer, "is_fast", False):
            fault = "the tokenizer does not say where in the text its tokens lie"
        else:
            return
        raise InvalidArgumentError(
            f"{where} is a chat, and {fault}; name one that does with {option('tokenizer=')}, "
            "such as that of the model's instruction-tuned version"
        )

    def _apply(self, where: str, messages: list[Message], tools: Any) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._dated(tools), tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidArgumentError(
                f"the chat template refuses {where} ({error}); mend or remove the record"
            ) from error
        return text

    def _dated(self, tools: Any) -> str | None:
        """The template with the date written in, since a template cannot be handed a function."""
        if not self.is_dated:
            return None
        source: str = self._tokenizer.get_chat_template(tools=tools)
        return _DATE.sub(lambda call: repr(self.today.strftime(call[2])), source)


def _message(where: str, given: Any) -> Message:
    """In the form that templates take. Arrow fills the keys that a message lacks with nulls."""
    pairs = given.items() if isinstance(given, Mapping) else ()
    message = {key: _listed(value) for key, value in pairs if value is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    is_empty = isinstance(given, Mapping) and given.keys() & {"content", "value", "tool_calls"}
    content = message.get("content", "" if is_empty else None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None  # type: ignore[arg-type]
    if not (isinstance(message.get("role"), str) and isinstance(content, str)):
        raise InvalidArgumentError(
            f"{where} is {given!r:.80}; give each message a role and a content that is text, "
            "or ShareGPT's from and value"
        )
    return {**message, "content": content}


def _listed(value: Any) -> Any:
    """pandas keeps lists as arrays, which a template cannot read."""
    if isinstance(value, Mapping):
        return {key: _listed(each) for key, each in value.items()}
    return list(map(_listed, value)) if isinstance(value, list | np.ndarray) else value


def _tools(where: str, given: Any) -> Any:
    """Datasets often keep them as JSON, since each tool has other keys."""
    if not isinstance(given, str):
        return None if isinstance(given, float) else _listed(given) or None  # NaN is pandas's null.
    try:
        return json.loads(given.strip() or "null") or None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"the tools of {where} are {given!r:.60}; give a list of them, or that list as JSON"
        ) from error


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]


def _spans(
    where: str, text: str, marked: str, said: Sequence[_Said]
) -> Iterator[tuple[str, int, int]]:
    """The role, start and stop of the words in `text`, which is `marked` without its marks."""
    at = 0
    for gap, shown, (role, _, before, after) in _shown(marked, said):
        start = at + len(gap)
        # The marks change the rest only under a template that tests what a message says.
        if not text.startswith(gap + shown, at) and (start := text.find(shown, at)) < 0:
            raise InvalidArgumentError(
                f"cannot tell where the chat template puts the {role}'s words in {where}; "
                "give the chat as rendered text"
            )
        first, at = start - len(before) * text.endswith(before, at, start), start + len(shown)
        yield role, first, at + len(after) * text.startswith(after, at)


def _shown(marked: str, said: Sequence[_Said]) -> Iterator[tuple[str, str, _Said]]:
    """The template's text before some words, those words as it writes them, and whose they are.

    A template that drops one end of them drops that mark, and then what is left is matched.
    """
    parts = _MARKS.split(marked)
    stretches, marks = parts[::2], [-1, *map(int, parts[1::2]), -1]
    gap = ""
    for stretch, left, right in zip(stretches, marks, marks[1:], strict=False):
        opens, closes = (0 <= mark < 2 * len(said) for mark in (left, right))
        opens, closes = opens and left % 2 == 0, closes and right % 2 == 1
        if opens and right == left + 1:
            yield gap, stretch, said[left // 2]
            gap = ""
            continue
        if opens:
            shown = _shared_start(stretch, said[left // 2].words).rstrip()
            yield gap, shown, said[left // 2]._replace(after="")
            gap, stretch = "", stretch.removeprefix(shown)
        gap += stretch
        if closes:
            shown = _shared_start(stretch[::-1], said[right // 2].words[::-1])[::-1].lstrip()
            yield gap.removesuffix(shown), shown, said[right // 2]._replace(before="")
            gap = ""


def _shared_start(one: str, other: str) -> str:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((count for count, (a, b) in pairs if a != b), len(other))]
