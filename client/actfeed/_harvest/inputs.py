"""What each kind of input gives to a harvest."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from actfeed._harvest.hooks import Hook
from actfeed._harvest.job import HarvestJob, Target
from actfeed_storage.write.team import Team


class Inputs(Protocol):
    """A harvest uses these members once each, in this order."""

    @property
    def key(self) -> Mapping[str, Any]:
        """JSON that fixes the rows, besides the model, the hooks and the inputs themselves."""

    def job(
        self, target: Target, key: Mapping[str, Any], hooks: Sequence[Hook], team: Team
    ) -> HarvestJob: ...

    @property
    def provenance(self) -> Mapping[str, Any]: ...

    def note_unused(self) -> None:
        """Warn of the settings that have made no difference to any input."""
