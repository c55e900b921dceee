"""Renders a chat with the tokenizer's template, and finds whose words each token is."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array

ROLE = "role"
TEMPLATE, PLAIN = "template", "text"
ROLES = (TEMPLATE, "system", "user", "assistant")
"""These have the same codes in every store. Other roles get theirs as they appear."""

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WORDS = ("content", "reasoning_content", "thinking")
# Unicode keeps these noncharacters for a program's own use, so no text should hold them.
_MARK, _MARKS = "\ufdd0{}\ufdd1", re.compile("\ufdd0([0-9]+)\ufdd1")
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


class ChatTemplate:
    """That of one tokenizer.

    Attributes:
        today: The date that the template is told. It must not change while a store is written.
        is_dated: Whether the template asks for it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.today = datetime.date.today()
        self.is_dated = "strftime_now" in str(getattr(tokenizer, "chat_template", ""))

    def render(self, where: str, chat: Sequence[Any], tools: Any) -> Rendered:
        """The chat is rendered again with a mark after each message, to see where its words went.

        Searching for the words would not do: a user's "system" is in the template too.
        """
        self._check_tokenizer(where)
        messages = [_message(f"{where}, message {n}", each) for n, each in enumerate(chat, 1)]
        marked: list[Message] = []
        said: list[tuple[str, str]] = []
        for message in messages:
            marked.append(dict(message))
            for key in _WORDS:
                if isinstance(words := message.get(key), str) and words.strip():
                    end = len(words.rstrip())
                    marked[-1][key] = words[:end] + _MARK.format(len(said)) + words[end:]
                    said.append((message["role"], words))
        tools = tools or None
        text = self._apply(where, messages, tools)
        return Rendered(text, list(_spans(where, text, self._apply(where, marked, tools), said)))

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
    message = {key: value for key, value in pairs if value is not None}
    if "role" not in message and isinstance(speaker := message.pop("from", None), str):
        message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    is_empty = isinstance(given, Mapping) and given.keys() & {"content", "value", "tool_calls"}
    content = message.get("content", "" if is_empty else None)
    if isinstance(content, list | np.ndarray):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None  # type: ignore[arg-type]
    if not (isinstance(message.get("role"), str) and isinstance(content, str)):
        raise InvalidArgumentError(
            f"{where} is {given!r:.80}; give each message a role and a content that is text, "
            "or ShareGPT's from and value"
        )
    return {**message, "content": content}


def _spans(
    where: str, text: str, marked: str, said: Sequence[tuple[str, str]]
) -> Iterator[tuple[str, int, int]]:
    """A template may trim a message or drop its start, so its words are what is left of its end."""
    stretches, at = _MARKS.split(marked), 0
    for stretch, number in zip(stretches[:-1:2], stretches[1::2], strict=True):
        role, words = said[int(number)] if int(number) < len(said) else (TEMPLATE, "")
        whole = shown = words.rstrip()
        if not stretch.endswith(whole):
            shown = whole[len(whole) - _shared_end(stretch, whole) :].lstrip()
        start = at + len(stretch) - len(shown)
        # The marks move the words only under a template that tests how a message ends.
        if not text.startswith(stretch, at) and (start := text.find(shown, at)) < 0:
            raise InvalidArgumentError(
                f"cannot tell where the chat template puts the {role}'s words in {where}; "
                "give the chat as rendered text"
            )
        at, spaces = start + len(shown), words[len(whole) :]
        yield role, start, at + len(spaces) * text.startswith(spaces, at)


def _shared_end(one: str, other: str) -> int:
    pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(one), len(other)))
