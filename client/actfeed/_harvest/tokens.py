"""Turns documents into token ids, and says which special tokens go around them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from actfeed._core.arguments import warn
from actfeed._harvest.chats import ROLE, ChatTemplate, Rendered
from actfeed._harvest.corpus import Document, Media
from actfeed._harvest.cutting import Added, Cutter, Frame, Tokenised
from actfeed._harvest.labels import Label, Named, field_label
from actfeed._harvest.settings import Settings
from actfeed._hub import disputed_ids, load_tokenizer, origin
from actfeed_proto.errors import Error, InvalidArgumentError, MismatchError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array, Ids

_DEFAULT_CONTEXT = 1024
_PADDING_RUN = 3

Numbered = tuple[int, Document]
"""A document and its place in the corpus."""


def length_of(document: Document) -> int:
    """Its characters or token ids, with those of its source."""
    source = document.source
    more = source.length if isinstance(source, Media) else length_of(source) if source else 0
    if isinstance(chat := document.content, list):
        return more + sum(len(str(message)) for message in chat)
    return more + len(document.content)


class Encoder:
    """Gives documents the token ids that one model reads.

    Attributes:
        makers: The tokenizers that made the ids so far. None stands for the model's own.
    """

    columns: Sequence[str] = ()

    def __init__(
        self, model: Any, tokenizer: Any, settings: Settings, unloaded: Error | None = None
    ) -> None:
        """`unloaded` says why there is no tokenizer, if one was looked for."""
        self._tokenizer, self._settings, self._unloaded = tokenizer, settings, unloaded
        self.template = ChatTemplate(tokenizer)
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

        is_bare = tokenizer is None or settings.no_special_tokens
        self._side = "text" if settings.target_field is None else "text_target"
        prefix, suffix = ([], []) if is_bare else _frame(tokenizer, self._side)
        if settings.bos and not bos:
            raise InvalidArgumentError(
                f"the tokenizer has no BOS token; leave out {option('bos=True')}"
            )
        first = bos[:1] if settings.bos else []
        prefix = prefix if not first or prefix[:1] == first else first + prefix
        if settings.target_field is not None:
            prefix, suffix = _decoder_frame(model, prefix, suffix)
            first = prefix[:1]
        self._bare_frame = Frame(tuple(first))
        self._text_frame = Frame(tuple(prefix), tuple(suffix))
        self._separator: Added = ()
        if settings.pack:
            self._separator = tuple((bos or eos or _ids_of(tokenizer, "sep_token_id"))[:1])
            if not self._separator:
                raise InvalidArgumentError(
                    f"{option('pack')} needs a BOS, EOS or SEP token to put between documents; "
                    f"name a {option('tokenizer')} that has one"
                )
        if (framing := len(prefix) + len(suffix)) >= self.context:
            raise InvalidArgumentError(
                f"{option('context')} ({self.context}) leaves no room beside the {framing} special "
                "tokens that frame each sequence; raise it"
            )

    @property
    def facts(self) -> dict[str, Any]:
        """What fixes the rows, besides the tokens."""
        special = hashlib.sha256(str(self.special).encode()).hexdigest()[:32]
        return {"context": self.context, "special_tokens": special}

    def cutter(self) -> Cutter:
        return Cutter(self.context, self._separator, pack=self._settings.pack)

    def encode(self, documents: Sequence[Numbered]) -> Iterator[Tokenised]:
        """If it refuses a document, it first gives all before that one."""
        for (number, document), (ids, roles) in zip(
            documents, self._encoded([document for _, document in documents]), strict=True
        ):
            self._check_maker(document, ids)
            if ids.size and not 0 <= ids.min() <= ids.max() < self._vocabulary:
                wrong = ids.min() if ids.min() < 0 else ids.max()
                raise InvalidArgumentError(
                    f"{document.where} has token id {wrong}, outside the model's vocabulary of "
                    f"{self._vocabulary:,}; use the model's own tokenizer"
                )
            frame, count = self._text_frame, len(ids)
            real: Array | slice = slice(None)
            if roles is not None:
                # The template says which special tokens a chat has. If it starts as a text would,
                # then so do the further sequences of a long one.
                starts_alike = tuple(ids[: len(frame.prefix)]) == frame.prefix
                frame = Frame(frame.prefix) if starts_alike else self._bare_frame
            elif document.kept is not None:
                frame, count, real = self._bare_frame, len(document.kept), document.kept
            elif not isinstance(document.content, str):
                frame, real = self._bare_frame, self._unpadded(document, ids)
                ids = ids[real]
            labels = self._labels(document, roles, count, real) if ids.size else {}
            yield Tokenised(number, document.where, ids.astype(np.int32), frame, labels)

    def _labels(
        self, document: Document, roles: Named | None, count: int, real: Array | slice
    ) -> dict[str, Label]:
        labels = {
            name: field_label(document.where, document.fields, field, count, real)
            for name, field in self._settings.kept_fields.items()
        }
        if roles is not None and labels.get(ROLE) is not None:
            raise InvalidArgumentError(
                f"{document.where} is a chat, which has a {ROLE!r} column of its own; rename the "
                f"field with {option('keep_field=')} NAME=FIELD"
            )
        return labels if roles is None else {**labels, ROLE: roles}

    def _check_maker(self, document: Document, ids: Array) -> None:
        maker = None if isinstance(document.content, str | list) else document.made_by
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

    def _encoded(self, documents: Sequence[Document]) -> Iterator[tuple[Array, Named | None]]:
        """Each one's ids, and a chat's roles. The tokenizer gets many at once, for its threads."""
        if self._tokenizer is None and any(isinstance(d.content, str | list) for d in documents):
            raise self._unloaded or InvalidArgumentError(
                "the documents are text, and there is no tokenizer; "
                f"pass {option('tokenizer=')}, or give token ids"
            )
        chats: list[Rendered] = []
        refusal = None
        for place, (where, content, fields, *_) in enumerate(documents):
            try:
                if isinstance(content, list):
                    chats.append(self.template.render(where, content, fields.get("tools")))
            except Error as error:
                documents, refusal = documents[:place], error
                break
        texts = [d.content for d in documents if isinstance(d.content, str)]
        of_texts = iter(_encode(self._tokenizer, texts, self._side)["input_ids"] if texts else ())
        of_chats = self._encoded_chats(chats)
        for document in documents:
            if isinstance(content := document.content, str):
                ids = next(of_texts)
                yield np.array(ids if content.strip() else [], np.int64), None
            else:
                yield next(of_chats) if isinstance(content, list) else (content, None)
        if refusal:
            raise refusal

    def _encoded_chats(self, chats: Sequence[Rendered]) -> Iterator[tuple[Array, Named]]:
        found = _encode(self._tokenizer, [chat.text for chat in chats], return_offsets_mapping=True)
        for chat, ids, offsets in zip(
            chats, found["input_ids"], found["offset_mapping"], strict=True
        ):
            names, places = chat.roles(offsets)
            # The first name is the template's, and the last place is for added tokens.
            yield np.array(ids, np.int64), Named(names, np.append(places, 0))

    def _unpadded(self, document: Document, ids: Array) -> slice:
        if document.unclear_mask:
            name, mask = document.unclear_mask
            if mask.shape == ids.shape and len(np.unique(mask)) == 2:
                # It marks padding if one of its values covers only a padding token, at the ends.
                for filler in self._fillers:
                    for padding in (mask == mask[-1], mask == mask[0]):
                        inner = np.flatnonzero(~padding)
                        if (ids[padding] == filler).all() and (np.diff(inner) == 1).all():
                            return slice(inner[0], inner[-1] + 1)
                self._warn(
                    f"{document.where} has a {name!r} that does not single out the padding token, "
                    "so it is not applied; if it marks padding, name it attention_mask"
                )
        part = slice(None)
        if self._padding:
            real = np.flatnonzero(ids != self._padding[0])
            part = slice(real[0], real[-1] + 1) if real.size else slice(0)
        ids = ids[part]
        if len(ids) > _PADDING_RUN and not self._warned:
            for edge in (ids[:_PADDING_RUN].tolist(), ids[-_PADDING_RUN:].tolist()):
                if len(set(edge)) == 1 and edge[0] in (self.special or self._fillers):
                    self._warn(
                        f"{document.where} starts or ends with a run of token {edge[0]}, which is "
                        "stored; if it is padding, give each document an attention_mask"
                    )
        return part

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)


def _encode(
    tokenizer: Any, texts: list[str], side: str = "text", *, special: bool = False, **options: bool
) -> Any:
    # The tokenizer's own settings for padding and truncation must not add or lose a token.
    options |= dict.fromkeys(("padding", "truncation", "verbose"), False)
    if side == "text":
        return tokenizer(texts, add_special_tokens=special, **options)
    return tokenizer(text_target=texts, add_special_tokens=special, **options)


def _frame(tokenizer: Any, side: str) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    [bare], [framed] = (
        _encode(tokenizer, ["a"], side, special=special)["input_ids"] for special in (False, True)
    )
    for start in range(len(framed) - len(bare) + 1):
        if framed[start : start + len(bare)] == bare:
            return framed[:start], framed[start + len(bare) :]
    raise InvalidArgumentError(
        "cannot tell where the tokenizer puts its special tokens; give token ids instead of text"
    )


def _decoder_frame(model: Any, prefix: list[int], suffix: list[int]) -> tuple[list[int], list[int]]:
    """A decoder reads its target one place to the right, so the last special token drops out."""
    start = _ids_of(model.config, "decoder_start_token_id") or _ids_of(
        getattr(model, "generation_config", None), "decoder_start_token_id"
    )
    if len(suffix) > 1 and hasattr(model, "prepare_decoder_input_ids_from_labels"):
        # mBART starts with the token of the language, which ends its target.
        labels = torch.tensor([suffix])
        start = model.prepare_decoder_input_ids_from_labels(labels)[0, :1].tolist()
    if not start:
        raise InvalidArgumentError(
            "the model does not say how its decoder starts; set decoder_start_token_id in its "
            "configuration"
        )
    return (prefix if prefix[:1] == start else start + prefix), suffix[:-1]


def _ids_of(holder: Any, attribute: str) -> list[int]:
    value = getattr(holder, attribute, None)
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def _context(config: Any, tokenizer: Any, asked: int | None) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    positions = positions or getattr(config, "max_target_positions", None)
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
