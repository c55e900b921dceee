"""Turns documents into sequences of token ids."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from actfeed._core.arguments import warn
from actfeed._harvest.corpus import Document
from actfeed._harvest.settings import Settings
from actfeed._hub import disputed_ids, load_tokenizer, origin
from actfeed_proto.errors import InvalidArgumentError, MismatchError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, Ids

_DEFAULT_CONTEXT = 1024
_PADDING_RUN = 3


class Splitter:
    """Cuts documents into sequences that one model can read.

    Attributes:
        makers: The tokenizers that made the ids so far. None stands for the model's own.
    """

    def __init__(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._own_name = origin(model if tokenizer is None else tokenizer)
        self.makers: set[str | None] = set()
        self._disputed: dict[str, Ids] = {}
        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        self._vocabulary = getattr(config, "vocab_size", None) or 1 << 31
        self.context = _context(config, tokenizer, settings.context)

        bos, eos, pad = (
            _ids_of(config if tokenizer is None else tokenizer, f"{role}_token_id")
            for role in ("bos", "eos", "pad")
        )
        added = getattr(tokenizer, "added_tokens_decoder", None)
        added = added if isinstance(added, Mapping) else {}  # Mistral's is a method that raises.
        marked = [token_id for token_id, token in added.items() if token.special]
        self.special = sorted({*bos, *eos, *pad, *marked, *_ids_of(tokenizer, "all_special_ids")})
        # A padding token that also starts or ends documents cannot be told from real tokens.
        self._padding = sorted({*pad} - {*bos, *eos})
        self._fillers = [*pad, *eos] or [0]
        self._warned = False

        self._prefix, self._suffix = ([], []) if tokenizer is None else _frame(tokenizer)
        if settings.bos and not bos:
            raise InvalidArgumentError(
                f"the tokenizer has no BOS token; leave out {option('bos=True')}"
            )
        self._bos = bos[:1] if settings.bos else []
        if self._prefix[:1] != self._bos:
            self._prefix = self._bos + self._prefix
        if (framing := len(self._prefix) + len(self._suffix)) >= self.context:
            raise InvalidArgumentError(
                f"{option('context')} ({self.context}) leaves no room beside the {framing} special "
                "tokens that frame each sequence; raise it"
            )

    @property
    def facts(self) -> dict[str, Any]:
        """What fixes the rows, besides the tokens."""
        special = hashlib.sha256(str(self.special).encode()).hexdigest()[:32]
        return {"context": self.context, "special_tokens": special}

    def split(self, documents: Sequence[Document]) -> Iterator[list[Array]]:
        """Each document's sequences. An empty one has none."""
        for document, ids in self._encoded(documents):
            self._check_maker(document, ids)
            if ids.size and not 0 <= ids.min() <= ids.max() < self._vocabulary:
                wrong = ids.min() if ids.min() < 0 else ids.max()
                raise InvalidArgumentError(
                    f"{document.where} has token id {wrong}, outside the model's vocabulary of "
                    f"{self._vocabulary:,}; use the model's own tokenizer"
                )
            if isinstance(document.content, str):
                prefix, suffix = self._prefix, self._suffix
            else:
                ids = ids if document.masked else self._unpadded(document, ids)
                prefix, suffix = self._bos, []
            pieces = _pieces(ids, prefix, suffix, self.context) if ids.size else ()
            framed = ((prefix, piece, suffix) for piece in pieces)
            yield [np.concatenate(parts, dtype=np.int32, casting="unsafe") for parts in framed]

    def _check_maker(self, document: Document, ids: Array) -> None:
        maker = None if isinstance(document.content, str) else document.made_by
        if maker is None or maker == self._own_name:
            self.makers.add(maker if self._tokenizer is None else None)
            return
        self.makers.add(maker)
        if maker not in self._disputed:
            self._disputed[maker] = self._compare(maker)
        if self._disputed[maker].size and (wrong := ids[np.isin(ids, self._disputed[maker])]).size:
            raise MismatchError(
                f"{document.where} was tokenised by {maker!r}, whose id {wrong[0]} is not the same "
                "token in the model's tokenizer; give the text, or ids made for this model"
            )

    def _compare(self, maker: str) -> Ids:
        fault = f"the model's is not known; pass {option('tokenizer=')} to have them compared"
        if hasattr(self._tokenizer, "get_vocab"):
            try:
                return disputed_ids(load_tokenizer(maker, None), self._tokenizer)
            except NotFoundError:
                fault = "it cannot be loaded; check that the model's has the same vocabulary"
        warn(f"the ids were made by the tokenizer {maker!r}, and {fault}")
        return np.empty(0, np.int64)

    def _encoded(self, documents: Sequence[Document]) -> Iterator[tuple[Document, Array]]:
        texts = [d.content for d in documents if isinstance(d.content, str)]
        if texts and self._tokenizer is None:
            raise InvalidArgumentError(
                "the documents are text, and there is no tokenizer; "
                f"pass {option('tokenizer=')}, or give token ids"
            )
        encoded = iter(_encode(self._tokenizer, texts, special=False) if texts else ())
        for document in documents:
            content = document.content
            if isinstance(content, str):
                ids = next(encoded)
                content = np.array(ids if content.strip() else [], np.int64)
            yield document, content

    def _unpadded(self, document: Document, ids: Array) -> Array:
        if document.unclear_mask:
            name, mask = document.unclear_mask
            if mask.shape == ids.shape and len(np.unique(mask)) == 2:
                # It marks padding if one of its values covers only a padding token, at the ends.
                for filler in self._fillers:
                    for padding in (mask == mask[-1], mask == mask[0]):
                        inner = np.flatnonzero(~padding)
                        if (ids[padding] == filler).all() and (np.diff(inner) == 1).all():
                            return ids[inner]
                self._warn(
                    f"{document.where} has a {name!r} that does not single out the padding token, "
                    "so it is not applied; if it marks padding, name it attention_mask"
                )
        if self._padding:
            real = np.flatnonzero(ids != self._padding[0])
            ids = ids[real[0] : real[-1] + 1] if real.size else ids[:0]
        if len(ids) > _PADDING_RUN and not self._warned:
            for edge in (ids[:_PADDING_RUN].tolist(), ids[-_PADDING_RUN:].tolist()):
                if len(set(edge)) == 1 and edge[0] in (self.special or self._fillers):
                    self._warn(
                        f"{document.where} starts or ends with a run of token {edge[0]}, which is "
                        "stored; if it is padding, give each document an attention_mask"
                    )
        return ids

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)


def _pieces(ids: Array, prefix: list[int], suffix: list[int], context: int) -> Iterator[Array]:
    """What goes between `prefix` and `suffix` in each sequence, so that neither comes twice."""
    room = context - len(prefix) - len(suffix)
    rest = _without_end(ids, suffix)
    while True:
        rest = _without_end(rest[::-1], prefix[::-1])[::-1]
        piece, rest = rest[:room], rest[room:]
        if not rest.size:
            yield piece
            return
        yield _without_end(piece, suffix)


def _without_end(ids: Array, end: list[int]) -> Array:
    for token in reversed(end):
        if ids.size and ids[-1] == token:
            ids = ids[:-1]
    return ids


def _encode(tokenizer: Any, texts: list[str], *, special: bool) -> list[list[int]]:
    # The tokenizer's own settings for padding and truncation must not add or lose a token.
    encoded = tokenizer(
        texts, add_special_tokens=special, padding=False, truncation=False, verbose=False
    )
    ids: list[list[int]] = encoded["input_ids"]
    return ids


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    [bare], [framed] = (_encode(tokenizer, ["a"], special=special) for special in (False, True))
    for start in range(len(framed) - len(bare) + 1):
        if framed[start : start + len(bare)] == bare:
            return framed[:start], framed[start + len(bare) :]
    raise InvalidArgumentError(
        "cannot tell where the tokenizer puts its special tokens; give token ids instead of text"
    )


def _ids_of(holder: Any, attribute: str) -> list[int]:
    value = getattr(holder, attribute, None)
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def _context(config: Any, tokenizer: Any, asked: int | None) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else None
    if asked is None:
        limits = (positions, getattr(tokenizer, "model_max_length", None), _DEFAULT_CONTEXT)
        return int(min(limit for limit in limits if limit))
    if positions and asked > positions:
        raise InvalidArgumentError(
            f"{option('context')} ({asked:,}) is longer than the model's {positions:,} positions; "
            "lower it"
        )
    return asked
