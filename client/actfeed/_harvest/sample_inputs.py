"""Samples as the inputs of a harvest."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from actfeed._harvest.hooks import Hook
from actfeed._harvest.job import Target
from actfeed._harvest.sample_job import SampleJob
from actfeed._harvest.samples import SampleBatcher
from actfeed._harvest.settings import Settings
from actfeed_storage.write.team import Team


class SampleInputs:
    def __init__(self, model: torch.nn.Module, samples: Any, settings: Settings) -> None:
        self._model, self._samples, self._settings = model, samples, settings
        self.key = {"feature_axis": settings.feature_axis}
        self.provenance: dict[str, Any] = {}

    def job(
        self, target: Target, key: Mapping[str, Any], hooks: Sequence[Hook], team: Team
    ) -> SampleJob:
        batcher = SampleBatcher(self._model, hooks, self._samples, self._settings)
        return SampleJob(target, key, self._settings, batcher)

    def note_unused(self) -> None:
        """What samples do not use is known before any is read."""
