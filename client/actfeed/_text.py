"""`actfeed.text_around`."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from actfeed._core.arguments import warn
from actfeed._core.arrays import to_numpy
from actfeed._core.mix import MixSource
from actfeed._core.steps import Steps, source_of
from actfeed._core.store import StoreSource
from actfeed._core.zip import ZipSource
from actfeed._hub import disputed_ids, load_tokenizer, origin
from actfeed._remote.feed import RemoteFeed
from actfeed_proto.errors import InvalidArgumentError, MismatchError, NotFoundError
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_storage.base.dtypes import Array, Ids
from actfeed_storage.order.selection import checked_ids
from actfeed_storage.read.opening import open_store
from actfeed_storage.read.take import take_rows
from actfeed_storage.tools.convert.rows import SOURCE_ROW

if TYPE_CHECKING:
    from actfeed._torch.aligned import Aligned
    from actfeed._torch.feed import Feed
    from actfeed._torch.mixture import Mixture


class Excerpt(NamedTuple):
    """A row's token and the text on either side. The three parts join into running text."""

    before: str
    token: str
    after: str


class _Tokens(NamedTuple):
    rows: int
    provenance: Mapping[str, Any]
    columns: list[str]
    gather: Callable[[Ids], list[Array]]
    """Each of `columns` at ids that rise along each line of a matrix."""
    sequence_rows: int = 0
    """The length of the sequences that a `[*]` view folds into rows."""


def text_around(
    source: "str | os.PathLike[str] | Feed | Aligned | Mixture",
    row_ids: Any,
    *,
    before: int = 12,
    after: int = 4,
    tokenizer: Any = None,
) -> list[Excerpt]:
    """`(before, token, after)` as text for each row, within the sequence that the model read.

    Only a packed sequence has text of several documents. The text also stops where rows were left
    out of the store. A shuffled copy is refused.

    Args:
        source: The path or URL of a store that has a `token` column, or any feed of one,
            or an `Aligned` or a `Mixture` of such stores.
        row_ids: Rows of the store, such as a batch's `row_id`. For a mixture, the pair
            `(source_ids, row_ids)`, with one entry for each row in both.
        before: The most tokens to show before each row.
        after: The most tokens to show after it.
        tokenizer: A Hugging Face tokenizer, or its name. Default: the one that the store names.
    """
    if min(before, after) < 0:
        raise InvalidArgumentError(f"before ({before}) and after ({after}) must be 0 or more")
    if isinstance(source, str | os.PathLike):
        return _around(_stored(source), row_ids, before, after, tokenizer)
    if not isinstance(source, Steps):
        raise InvalidArgumentError(
            f"source is a {type(source).__name__}; give a store's path, a Feed, an Aligned or a "
            "Mixture"
        )
    feed: Steps[Any] = source
    return served_text(source_of(feed), row_ids, before, after, tokenizer)


def served_text(
    batches: StoreSource | ZipSource | MixSource,
    row_ids: Any,
    before: int,
    after: int,
    tokenizer: Any,
) -> list[Excerpt]:
    """`text_around` for the batch source of a feed."""
    if not isinstance(batches, MixSource):
        return _around(_shared_tokens(batches, row_ids), row_ids, before, after, tokenizer)
    sources, ids = _mixture_rows(row_ids, len(batches.members))
    found: dict[int, Excerpt] = {}
    for index in np.unique(sources).tolist():
        places = np.flatnonzero(sources == index)
        tokens = _shared_tokens(batches.members[index], ids[places])
        excerpts = _around(tokens, ids[places], before, after, tokenizer)
        found.update(zip(places.tolist(), excerpts, strict=True))
    return [found[place] for place in range(len(ids))]


def _mixture_rows(pair: Any, sources: int) -> tuple[Ids, Array]:
    parts = [to_numpy(part, "row_ids") for part in pair] if isinstance(pair, tuple | list) else []
    if len(parts) != 2 or not parts[0].ndim or parts[0].shape != parts[1].shape:
        raise InvalidArgumentError(
            "a row id does not say which of a mixture's sources it is from; give the pair "
            "(batch['source_id'], batch['row_id']), or what mixture.row_ids(step) returns"
        )
    return checked_ids(parts[0].reshape(-1), sources, "source_ids"), parts[1].reshape(-1)


def _shared_tokens(source: StoreSource | ZipSource, row_ids: Any) -> _Tokens:
    """The tokens of one of the stores, which must agree with the others' at these rows."""
    if isinstance(source, StoreSource):
        return _served(source)
    stores = [
        _served(store)
        for store in source.stores
        if any(array.name == "token" for array in store.opened.store.arrays)
    ]
    if not stores:
        raise InvalidArgumentError(
            "none of the aligned stores has a 'token' column; give text_around a store that has"
        )
    ids = checked_ids(to_numpy(row_ids, "row_ids").reshape(-1), stores[0].rows, "row_ids")
    first, *others = (store.gather(ids[:, None])[0] for store in stores)
    if not all(np.array_equal(first, other) for other in others):
        raise MismatchError(
            "the aligned stores hold different tokens at these rows; give text_around one of them"
        )
    return next((store for store in stores if store.provenance.get("tokenizer")), stores[0])


def _tokenizer(provenance: Mapping[str, Any], given: Any, tokens: Array) -> Any:
    named, revision = provenance.get("tokenizer"), provenance.get("tokenizer_revision")
    if not (named and isinstance(named, str)):
        named = None
    if given is None:
        if named is None:
            raise InvalidArgumentError("the store does not name its tokenizer; pass tokenizer=")
        return load_tokenizer(named, revision)
    if isinstance(given, str | os.PathLike):
        given = load_tokenizer(os.fspath(given), None)
    if named is None or named == origin(given) or not hasattr(given, "get_vocab"):
        return given
    try:
        maker = load_tokenizer(named, revision, download=False)
        fault = "reads them differently" * bool(np.isin(tokens, disputed_ids(maker, given)).any())
    except NotFoundError:
        fault = "has another name" if origin(given) else ""
    if fault:
        warn(
            f"the store's ids were made by the tokenizer {named!r}, and the one given {fault}; "
            "leave out tokenizer= to use the store's"
        )
    return given


def _around(store: _Tokens, row_ids: Any, before: int, after: int, tokenizer: Any) -> list[Excerpt]:
    ids = checked_ids(to_numpy(row_ids, "row_ids").reshape(-1), store.rows, "row_ids")
    if before or after:
        _check_in_order(store)
    if not ids.size:
        return []
    wanted = ids[:, None] + np.arange(-before, after + 1)
    windows = wanted.clip(0, store.rows - 1)
    gathered = zip(store.columns, store.gather(windows), strict=True)
    columns = {name: values.reshape(wanted.shape) for name, values in gathered}
    tokenizer = _tokenizer(store.provenance, tokenizer, columns["token"])
    joined = (np.diff(windows) == 1) & _follows(columns, store.provenance.get("pack") is True)
    if store.sequence_rows:
        joined &= windows[:, 1:] % store.sequence_rows != 0
    stretches = np.cumsum(np.pad(~joined, ((0, 0), (1, 0))), axis=1)
    shown = stretches == stretches[:, [before]]
    return [
        _excerpt(tokenizer, line[keep].tolist(), int(keep[:before].sum()))
        for line, keep in zip(columns["token"], shown, strict=True)
    ]


def _check_in_order(store: _Tokens) -> None:
    """Refuse a copy in which no column tells which rows were neighbours in the text."""
    steps = store.provenance.get("converted")
    moves = [
        step
        for step in (steps if isinstance(steps, list) else [])
        if isinstance(step, dict) and step.keys() & {"subset", "where", "shuffle_seed"}
    ]
    is_filtered = "hooks" in store.provenance and "where" in store.provenance  # By its harvest.
    if any("shuffle_seed" in step for step in moves):
        fault = "were shuffled"
    elif len(moves) + is_filtered > 1:
        fault = "were chosen more than once"
    elif moves and SOURCE_ROW not in store.columns:
        fault = f"were chosen from another's, and it has lost {SOURCE_ROW!r}"
    else:
        return
    raise InvalidArgumentError(
        f"the store's rows {fault}, so the rows next to one are not the text around it; call "
        f"text_around on {moves[-1].get('source')!r} with these rows' {SOURCE_ROW!r} values"
    )


def _follows(columns: Mapping[str, Array], is_packed: bool) -> Array:
    """For each row of a line but the first, whether it is the next token of the same sequence."""
    follows = np.ones_like(columns["token"][:, 1:], bool)
    if (doc := columns.get("doc")) is not None and not (is_packed and "position" in columns):
        follows &= doc[:, 1:] == doc[:, :-1]
    for name in columns.keys() & {SOURCE_ROW, "position"}:
        follows &= np.diff(columns[name].astype(np.int64)) == 1
    return follows


def _columns(row_shapes: Mapping[str, Sequence[int]]) -> list[str]:
    if row_shapes.get("token"):
        raise InvalidArgumentError(
            f"'token' has rows of shape {list(row_shapes['token'])}; "
            "give text_around a feed of a [*] view, which has one token a row"
        )
    guides = ("doc", "position", SOURCE_ROW)
    return ["token", *(name for name in guides if name in row_shapes and not row_shapes[name])]


def _stored(location: str | os.PathLike[str]) -> _Tokens:
    store = open_store(location).for_arrays(["token"])
    names = _columns({name: info.row_shape for name, info in store.arrays.items()})
    readers = [store.reader(name) for name in names]

    def gather(windows: Ids) -> list[Array]:
        return [take_rows(reader, windows) for reader in readers]

    return _Tokens(store.rows, store.provenance, names, gather)


def _served(source: StoreSource) -> _Tokens:
    """Asks the feed's own daemons, so the feed need not list these columns or select the rows."""
    store, pinned = source.opened.store, source.remote.spec
    names = _columns({array.name: array.row_shape for array in store.arrays})
    # Beside one folded column the others fold too.
    folded = any("[*]" in name for output in pinned.outputs for name in output.arrays)
    asked = ["token[*]" if folded else "token", *names[1:]]
    spec = pb.FeedSpec(
        store=pinned.store,
        store_rows=None if source.follower else pinned.store_rows,
        outputs=[pb.Output(arrays=[name]) for name in asked],
        batch_size=1,
    )
    remote = RemoteFeed.open(source.remote.replicas, spec, None)
    return _Tokens(
        remote.spec.store_rows,
        json.loads(store.provenance or "{}"),
        names,
        lambda ids: remote.gather(ids.ravel()),
        store.rows // store.items if folded and store.items else 0,
    )


def _excerpt(tokenizer: Any, tokens: list[int], index: int) -> Excerpt:
    # A token decoded alone can lose its leading space or be part of a character, so the whole
    # text is decoded, and cut where its shorter versions end.
    head, through, whole = (
        tokenizer.decode(tokens[:count], clean_up_tokenization_spaces=False)
        for count in (index, index + 1, len(tokens))
    )
    start, stop = (_shared_length(part, whole) for part in (head, through))
    stop = max(start, stop + (stop < len(through)))
    return Excerpt(whole[:start], whole[start:stop], whole[stop:])


def _shared_length(part: str, whole: str) -> int:
    pairs = enumerate(zip(part, whole, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(part), len(whole)))
