"""Documents as the inputs of a harvest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from actfeed._core.arguments import no_effect
from actfeed._harvest.batchers import TextBatcher
from actfeed._harvest.corpus import Corpus, FileRecords, ObjectRecords
from actfeed._harvest.hooks import Hook
from actfeed._harvest.job import Target
from actfeed._harvest.loading import Loaded
from actfeed._harvest.sequences import TokenStream
from actfeed._harvest.settings import Settings
from actfeed._harvest.text_job import CorpusSize, TextJob
from actfeed._harvest.tokens import Splitter
from actfeed._hub import origin
from actfeed_storage.write.team import Team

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
    ) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._paths = paths
        records = (
            ObjectRecords(documents) if paths is None else FileRecords(paths, settings.encoding)
        )
        self._corpus = Corpus(records, settings.field)
        self._splitter = Splitter(model, tokenizer.value, settings)
        self.key = self._splitter.facts

    def job(
        self, target: Target, key: Mapping[str, Any], hooks: Sequence[Hook], team: Team
    ) -> TextJob:
        settings, splitter = self._settings, self._splitter
        records = self._corpus.records
        size = CorpusSize(documents=records.length, characters=records.plain_bytes)
        stream = TokenStream(self._corpus, splitter, settings, team)
        batcher = TextBatcher(self._model, hooks, splitter.special, settings.batch_size)
        return TextJob(target, key, settings, stream, batcher, size, self._tokenizer.value, team)

    @property
    def provenance(self) -> dict[str, Any]:
        tokenizer, commit = self._tokenizer
        facts = {
            "tokenizer": origin(tokenizer),
            "tokenizer_revision": commit,
            "context": self._splitter.context,
            "corpus": self._paths and [str(file) for file in self._paths[:_NAMED_FILES]],
        }
        known = {name: value for name, value in facts.items() if value is not None}
        if makers := self._splitter.makers - {None}:
            # A resumed store may name the model's tokenizer, so both facts are overwritten.
            known |= {"tokenizer": min(filter(None, makers)), "tokenizer_revision": None}
        return known

    def note_unused(self) -> None:
        if self._settings.field is not None and "field" not in self._corpus.used:
            no_effect("field", "the documents are not records with fields")
        if self._settings.encoding is not None and "encoding" not in self._corpus.used:
            no_effect("encoding", "it is only for text files that have no byte-order mark")
