"""Documents as the inputs of a harvest."""

import dataclasses
import datetime
import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from actfeed._core.arguments import no_effect, warn
from actfeed._harvest import shuffling
from actfeed._harvest.batchers import TextBatcher
from actfeed._harvest.choosing import Chooser
from actfeed._harvest.corpus import Corpus, FileRecords, ObjectRecords
from actfeed._harvest.corpus.datasets import Dataset
from actfeed._harvest.earlier import COLUMNS
from actfeed._harvest.hooks import Hook
from actfeed._harvest.job import Target
from actfeed._harvest.labels import Labels
from actfeed._harvest.loading import Loaded
from actfeed._harvest.replay import Recording, Replay
from actfeed._harvest.settings import Settings
from actfeed._harvest.stream import TokenStream
from actfeed._harvest.text_job import CorpusSize, TextJob
from actfeed._harvest.tokens import Encoder, Numbered
from actfeed._hub import origin
from actfeed_proto.spelling import option
from actfeed_storage.read.native import NativeStore
from actfeed_storage.tools.convert.rows import SOURCE_ROW
from actfeed_storage.write.rows import WriteOptions
from actfeed_storage.write.team import ALONE, Team

_NAMED_FILES = 20  # Provenance is rewritten at every commit, so it stays small.


class TextInputs:
    """The documents are those of `paths`, or if that is None those of `documents`."""

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: Loaded,
        paths: Sequence[Path] | None,
        documents: Any,
        settings: Settings,
        options: WriteOptions,
    ) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._paths, self._documents, self._options = paths, documents, options
        records = (
            ObjectRecords(documents) if paths is None else FileRecords(paths, settings.encoding)
        )
        # A dot is in a field's own name, or else picks a part of the field.
        fields = settings.kept_fields.values()
        others = [name for field in fields for name in (field, field.partition(".")[0])]
        self._corpus = Corpus(records, settings.field, others)
        self._encoder = Encoder(model, tokenizer.value, settings, tokenizer.fault)
        self._recording: Recording | None = None
        self._chooser: Chooser | None = None

    @property
    def key(self) -> dict[str, Any]:
        # A shuffled order depends on how many documents there are.
        count = {} if self._settings.shuffle_documents is None else {"corpus_size": self._count}
        return {**self._encoder.facts, **self._settings.recipe(), **count}

    def job(
        self, target: Target, key: Mapping[str, Any], hooks: Sequence[Hook], team: Team
    ) -> TextJob:
        settings, records, replay = self._settings, self._corpus.records, None
        if settings.where is not None:
            is_kept = self._options.keep or (target.manifest and target.manifest.keep)
            if is_kept and isinstance(self._documents, Iterator):
                self._recording = Recording(iter(self._read()))
            replay = self.replay(target, settings.batch_size, settings.max_rows)
        notes = {"vocabulary": _vocabulary(self._tokenizer.value), **self._date(target, team)}
        stream = self._stream(target, target.before, settings, team)
        self._chooser = stream.chooser
        size = CorpusSize(key.get("corpus_size") or records.length, records.plain_bytes)
        batcher = TextBatcher(self._model, hooks, self._encoder.special, settings.batch_size)
        return TextJob(target, key, settings, stream, batcher, size, replay, notes, team)

    def replay(self, target: Target, batch_size: int, max_rows: int | None) -> Replay:
        settings = dataclasses.replace(self._settings, batch_size=batch_size, max_rows=max_rows)
        self._date(target, ALONE)
        return Replay(lambda store: self._stream(target, store, settings, ALONE), batch_size)

    @property
    def provenance(self) -> dict[str, Any]:
        tokenizer, commit, _ = self._tokenizer
        facts = {
            "tokenizer": origin(tokenizer),
            "tokenizer_revision": commit,
            "context": self._encoder.context,
            **self._settings.recipe(),
            "corpus": self._paths and [str(file) for file in self._paths[:_NAMED_FILES]],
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
        if count is None and isinstance(self._documents, Dataset):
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
        labels = Labels(settings.kept_fields, taken, store.manifest if store else None)
        chooser = None if settings.where is None else Chooser(settings.where, norms)
        documents = self._recording or self._read()
        return TokenStream(documents, self._encoder, labels, chooser, settings, team)

    def _date(self, target: Target, team: Team) -> dict[str, str]:
        """Gives a chat template that writes the date the first run's. Returns a note of that."""
        template = self._encoder.template
        if not template.is_dated:
            return {}
        date = target.bookmark.get("date") or team.share(template.today.isoformat())[0]
        template.today = datetime.date.fromisoformat(date)
        return {"date": date}


def _vocabulary(tokenizer: Any) -> str | None:
    if not hasattr(tokenizer, "get_vocab"):
        return None
    return hashlib.sha256(repr(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:32]
