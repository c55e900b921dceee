"""`where=`: which tokens a harvest stores."""

from collections.abc import Mapping, Sequence

from actfeed._core.arguments import warn
from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array
from actfeed_storage.derived.where import RowFilter
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.write.names import Names

_PATIENCE = 1 << 22  # Tokens. A filter that has passed none of so many may never pass one.


class Chooser:
    """A filter over the columns that are known before the model runs.

    So every rank knows where each row goes, and a sequence with no row to store is never run.
    """

    def __init__(self, expression: str, norms: Sequence[str]) -> None:
        self._expression, self._norms = expression, norms
        self._filter: RowFilter | None = None
        self._names: Names = {}
        self._refused: int | None = 0
        """The tokens so far, until one passes or that has been pointed out."""

    def passes(self, columns: Mapping[str, Array], names: Names) -> Array:
        """Whether each token passes. `names` has those that the columns have had so far."""
        self._names, count = names, len(columns["doc"])
        self._filter = self._filter or self._parse(columns)
        passed = self._filter.passes(columns, count, names)
        self._refused = None if self._refused is None or passed.any() else self._refused + count
        if self._refused and self._refused > _PATIENCE:
            warn(self.nothing_passed())
            self._refused = None
        return passed

    def _parse(self, columns: Mapping[str, Array]) -> RowFilter:
        dtypes = {name: values.dtype.name for name, values in columns.items()}
        dtypes |= dict.fromkeys(self._norms, "float32")
        arrays = {name: ArrayInfo(name, dtype, (), 1) for name, dtype in dtypes.items()}
        parsed = RowFilter(self._expression, arrays, self._names, open_names=self._names.keys())
        if late := [name for name in parsed.columns if name in self._norms]:
            raise InvalidArgumentError(
                f"{option('where')} chooses rows before the model runs, so it cannot use "
                f"{late[0]!r}; give that condition to the feed, or to `actfeed convert`"
            )
        return parsed

    @property
    def has_seen_tokens(self) -> bool:
        return self._filter is not None

    def nothing_passed(self) -> str:
        return f"no row has passed {option('where')}; {self.unmet() or 'check the filter'}"

    def unmet(self) -> str | None:
        """What is wrong, if the filter has a name that no document has had."""
        try:
            if self._filter:
                self._filter.check_names(self._names)
        except NotFoundError as error:
            return str(error)
        return None
