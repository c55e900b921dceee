"""Documents as the inputs of a harvest."""

import dataclasses
import datetime
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from actfeed._core.arguments import no_effect, warn
from actfeed._harvest import shuffling
from actfeed._harvest.batchers import Batcher, Sources, TextBatcher
from actfeed._harvest.choosing import Chooser
from actfeed._harvest.corpus import Dataset
from actfeed._harvest.earlier import COLUMNS
from actfeed._harvest.given import Given
from actfeed._harvest.hooks import Hook
from actfeed._harvest.job import Target
from actfeed._harvest.labels import Labels
from actfeed._harvest.loading import Loaded, Loading
from actfeed._harvest.media import MEDIA, MediaBatcher, MediaEncoder, Medium
from actfeed._harvest.replay import Recording, Replay
from actfeed._harvest.settings import Settings
from actfeed._harvest.stream import TokenStream
from actfeed._harvest.targets import TextSources, require_decoder_hooks
from actfeed._harvest.text_job import CorpusSize, TextJob
from actfeed._harvest.tokens import Encoder, Numbered
from actfeed._hub import origin
from actfeed_proto.spelling import option
from actfeed_storage.read.native import NativeStore
from actfeed_storage.tools.convert.rows import SOURCE_ROW
from actfeed_storage.write.rows import WriteOptions
from actfeed_storage.write.team import ALONE, Team

_NAMED_FILES = 20  # Provenance is rewritten at every commit, so it stays small.
_FILE_NAMES = "doc/files.json"  # Zarr readers do not look inside an array's folder.


class TextInputs:
    """Texts, or images or recordings, which then take the place of texts or are their sources."""

    def __init__(
        self,
        model: torch.nn.Module,
        hooks: Sequence[Hook],
        loading: Loading,
        given: Given,
        settings: Settings,
        options: WriteOptions,
    ) -> None:
        self._model, self._given, self._settings, self._options = model, given, settings, options
        self._corpus = given.open(settings)
        self._recording: Recording | None = None
        self._chooser: Chooser | None = None
        self._medium: Medium | None = None
        self._sources: Sources | None = None
        self._encoder: Encoder | MediaEncoder
        if settings.target_field is not None:
            require_decoder_hooks(model, hooks)
        if settings.medium:
            kind = MEDIA[settings.medium]
            self._medium = kind(model, loading.load_processor(model, kind.loader))
        if self._medium and not settings.has_tokens:
            self._tokenizer = Loaded(None, None)
            self._media_batcher = MediaBatcher(self._medium, hooks, settings.feature_axis)
            self._encoder = MediaEncoder(self._medium, self._media_batcher, settings)
            return
        self._tokenizer = tokenizer = loading.load_tokenizer()
        self._encoder = Encoder(model, tokenizer.value, settings, tokenizer.fault)
        if self._medium:
            self._sources = self._medium.sources
        elif settings.target_field is not None:
            self._sources = TextSources(model, tokenizer, settings)

    @property
    def key(self) -> dict[str, Any]:
        settings = self._settings
        key = {**self._encoder.facts, **settings.recipe()}
        if settings.shuffle_documents is not None:  # The order depends on how many there are.
            key["corpus_size"] = self._count
        if self._medium:
            key |= {"medium": settings.medium, "processor": self._medium.digest}
        return key

    def job(
        self, target: Target, key: Mapping[str, Any], hooks: Sequence[Hook], team: Team
    ) -> TextJob:
        settings, records, replay = self._settings, self._corpus.records, None
        if settings.needs_corpus:
            is_kept = self._options.keep or (target.manifest and target.manifest.keep)
            if is_kept and isinstance(self._given.documents, Iterator):
                self._recording = Recording(iter(self._read()))
            replay = self.replay(target, settings.batch_size, settings.max_rows)
        notes = {"vocabulary": _vocabulary(self._tokenizer.value), **self._date(target, team)}
        stream = self._stream(target, target.before, settings, team)
        self._chooser = stream.chooser
        characters = None if self._medium else records.plain_bytes
        size = CorpusSize(key.get("corpus_size") or records.length, characters)
        batcher = self.batcher(hooks, settings.batch_size)
        job = TextJob(target, key, settings, stream, batcher, size, replay, notes, team)
        if (files := self._given.media_files) and not team.rank:
            names = json.dumps(list(map(os.path.abspath, files)), indent=0)
            job.attachments = {_FILE_NAMES: names.encode()}
        return job

    def batcher(self, hooks: Sequence[Hook], batch_size: int) -> Batcher:
        if self._medium is None or self._settings.has_tokens:
            return TextBatcher(self._model, hooks, self._encoder.special, batch_size, self._sources)
        if hooks == self._media_batcher.hooks:
            return self._media_batcher
        return MediaBatcher(self._medium, hooks, self._settings.feature_axis)

    def replay(self, target: Target, batch_size: int, max_rows: int | None) -> Replay:
        settings = dataclasses.replace(self._settings, batch_size=batch_size, max_rows=max_rows)
        self._date(target, ALONE)
        return Replay(lambda store: self._stream(target, store, settings, ALONE), batch_size)

    @property
    def provenance(self) -> dict[str, Any]:
        tokenizer, commit, _ = self._tokenizer
        paths = self._given.named
        facts = {
            "tokenizer": origin(tokenizer),
            "tokenizer_revision": commit,
            "context": self._encoder.facts.get("context"),
            "medium": self._settings.medium,
            **self._settings.recipe(),
            "corpus": None if paths is None else [str(file) for file in paths[:_NAMED_FILES]],
        }
        known = {name: value for name, value in facts.items() if value is not None}
        if makers := self._encoder.makers - {None}:
            # A resumed store may name the model's tokenizer, so both facts are overwritten.
            known |= {"tokenizer": min(filter(None, makers)), "tokenizer_revision": None}
        return known

    def note_unused(self) -> None:
        if self._settings.field is not None and "field" not in self._corpus.used:
            no_effect("field", "the documents are not records with fields")
        if self._settings.encoding is not None and "encoding" not in self._corpus.used:
            no_effect("encoding", "it is only for text files that have no byte-order mark")
        if self._chooser and (unmet := self._chooser.unmet()):
            warn(unmet)

    @functools.cached_property
    def _count(self) -> int | None:
        count = self._corpus.count()
        if count is None and isinstance(self._given.documents, Dataset):
            warn(
                f"the dataset is streamed, so {option('shuffle_documents')} mixes only "
                f"{shuffling.BUFFER_DOCUMENTS:,} documents at a time; download it first to take "
                "them from all over"
            )
        return count

    def _read(self) -> Iterable[Numbered]:
        if (seed := self._settings.shuffle_documents) is None:
            return enumerate(self._corpus)
        if self._count is None:
            return shuffling.buffered(self._corpus, seed)
        return shuffling.permuted(self._corpus, self._count, seed)

    def _stream(
        self, target: Target, store: NativeStore | None, settings: Settings, team: Team
    ) -> TokenStream:
        norms = list(target.norms.values())
        taken = {*COLUMNS, SOURCE_ROW, *target.norms, *norms}
        own = {name: name for name in self._encoder.columns}
        labels = Labels(settings.kept_fields | own, taken, store.manifest if store else None)
        chooser = None if settings.where is None else Chooser(settings.where, norms)
        documents = self._recording or self._read()
        return TokenStream(documents, self._encoder, labels, chooser, settings, team)

    def _date(self, target: Target, team: Team) -> dict[str, str]:
        """Gives a chat template that writes the date the first run's. Returns a note of that."""
        if not (isinstance(self._encoder, Encoder) and self._encoder.template.is_dated):
            return {}
        template = self._encoder.template
        date = target.bookmark.get("date") or team.share(template.today.isoformat())[0]
        template.today = datetime.date.fromisoformat(date)
        return {"date": date}


def _vocabulary(tokenizer: Any) -> str | None:
    if not hasattr(tokenizer, "get_vocab"):
        return None
    return hashlib.sha256(repr(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:32]
