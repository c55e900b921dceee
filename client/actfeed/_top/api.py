"""`actfeed.top_examples`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from actfeed._core.mix import MixSource
from actfeed._core.steps import Steps, first_epoch, source_of
from actfeed._top.examples import TopExamples
from actfeed._top.ranking import NO_ROW, Ranking
from actfeed._top.text import AnySource
from actfeed._torch.team import current_team
from actfeed_proto.errors import InvalidArgumentError, MismatchError
from actfeed_storage.base.arguments import whole_number
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.order.rows import Position, Share
from actfeed_storage.write.team import ALONE, Team, together

if TYPE_CHECKING:
    from actfeed._numpy.feed import NumpyFeed
    from actfeed._torch.aligned import Aligned
    from actfeed._torch.feed import Feed
    from actfeed._torch.mixture import Mixture


@torch.inference_mode(False)
@torch.no_grad()
def top_examples(
    feed: "Feed | NumpyFeed | Aligned | Mixture",
    encode: Callable[[Any], Any],
    *,
    k: int = 16,
    features: int | None = None,
    group: Any = None,
    tokenizer: Any = None,
) -> TopExamples:
    """The `k` rows on which each feature is strongest, and how often it fires.

    It reads the feed's first epoch, whole, and leaves the feed's position as it is. All the ranks
    that share the feed must call it, and each gets the result over all their rows.

    Args:
        feed: The rows to search. It need not list `row_id` or `token`.
        encode: Takes a batch. It returns the strengths as `[rows, features]`, or a tuple that
            starts with each row's `values` and `indices`. A feature fires where it is above 0.
        k: The rows to keep for each feature.
        features: How many there are, which a tuple does not tell.
        group: The process group that the feed was given, if any.
        tokenizer: For showing the text, as in `text_around`.
    """
    if not isinstance(feed, Steps):
        raise InvalidArgumentError(
            f"feed is a {type(feed).__name__}; give a Feed, an Aligned or a Mixture"
        )
    if not callable(encode):
        raise InvalidArgumentError(f"encode is {_described(encode)}; give a function of a batch")
    steps: Steps[Any] = feed
    source: AnySource = source_of(steps)
    if source.epoch.unit != "rows":
        raise InvalidArgumentError('top_examples ranks rows; open the feed without unit="items"')
    k = whole_number("k", k, 1)
    features = None if features is None else whole_number("features", features, 1)
    team = _team_of(feed, k, group)
    share = Share(feed.rank, feed.rank + 1, feed.world_size)
    rankings: list[Ranking] = []

    def rank_own_rows() -> None:
        for position, batch in first_epoch(feed):
            codes = encode(batch)  # A GPU works on this while the row ids are fetched.
            keys = _keys(source, position)
            own = share.of(len(keys))
            values, indices, width = _checked(
                codes, len(own), rankings[0].features if rankings else features
            )
            if not rankings:
                rankings.append(Ranking(width, k, values.device))
            own_keys = torch.tensor(keys[own.start : own.stop], device=values.device)
            rankings[0].add_batch(values, indices, own_keys)

    together(team, rank_own_rows)
    ranking = _pooled(rankings[0], team)
    values, keys = ranking.table()
    source_ids = None
    if isinstance(source, MixSource):
        source_ids = torch.where(keys == NO_ROW, NO_ROW, keys % len(source.members))
        keys = keys // len(source.members)
    return TopExamples(
        features=torch.arange(ranking.features, device="cpu"),
        row_ids=keys,
        values=values,
        density=ranking.counts.cpu().double() / source.epoch.count,
        num_rows=source.epoch.count,
        source_ids=source_ids,
        tokenizer=tokenizer,
        _source=source,
    )


def _team_of(feed: Steps[Any], k: int, group: Any) -> Team:
    team = ALONE if feed.world_size == 1 else current_team(group)
    if team.size != feed.world_size:
        raise InvalidArgumentError(
            f"the feed is split over {feed.world_size} ranks, but {team.size} would pool their "
            "rows; give group= as the feed got it, or open the feed with world_size=1"
        )
    ranks, settings = zip(*team.share((feed.rank, (feed.fingerprint, k))), strict=True)
    if len(set(ranks)) < team.size or len(set(settings)) > 1:
        raise MismatchError(
            "the ranks do not hold the slices of one feed; give them all the same k, and feeds "
            "that differ only in rank"
        )
    return team


def _keys(source: AnySource, position: Position) -> Ids:
    """A number for each row of a batch, over all ranks. A mixture's also tells the source."""
    if isinstance(source, MixSource):
        sources, rows = source.row_ids(position.batch)
        return rows * len(source.members) + sources
    store = source.stores[0]
    return store.remote.row_ids(*store.address_at(position))


def _checked(codes: Any, rows: int, features: int | None) -> tuple[Tensor, Tensor | None, int]:
    """What `encode` returned, as values, their features if it is sparse, and how many exist."""
    pair = codes[:2] if isinstance(codes, tuple) and len(codes) > 1 else (codes, None)
    values, indices = map(_from_array, pair)
    if not (isinstance(values, Tensor) and values.ndim == 2 and len(values) == rows):
        raise InvalidArgumentError(
            f"encode returned {_described(values)} for a batch of {rows:,} rows; return "
            f"[{rows}, features], or the pair (values, indices). For several layers, flatten(1)"
        )
    values = values.to_dense()
    if values.dtype not in (torch.float16, torch.bfloat16):
        values = values.float()
    if values.numel() and not values.max() < torch.inf:
        raise InvalidArgumentError(
            "encode returned NaN or infinity; check the weights, and the feed's dtype and normalize"
        )
    if indices is None:
        if features not in (None, values.shape[1]):
            raise InvalidArgumentError(
                f"encode returned {values.shape[1]:,} features, not {features:,}; return the same "
                "number for every batch, and leave out features="
            )
        return values, None, values.shape[1]
    if not (
        isinstance(indices, Tensor)
        and indices.shape == values.shape
        and not indices.is_floating_point()
    ):
        raise InvalidArgumentError(
            f"encode returned {_described(values)} and then {_described(indices)}; return values "
            "and integer indices of one shape, or only the features' strengths"
        )
    if features is None:
        raise InvalidArgumentError(
            "encode returns (values, indices), which do not tell how many features there are; "
            "give features="
        )
    indices = indices.long()
    if (wrong := indices[(indices < 0) | (indices >= features)]).numel():
        raise InvalidArgumentError(
            f"encode returned the index {int(wrong[0])}; they must be from 0 to {features - 1}, "
            f"since features is {features:,}"
        )
    return values, indices, features


def _from_array(value: Any) -> Any:
    """An array of NumPy or JAX as a tensor. Anything else is left as it is."""
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else np.float32))


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"


def _pooled(own: Ranking, team: Team) -> Ranking:
    """The ranking over all ranks. They share a part at a time, so more ranks need no more room."""
    if team.size == 1:
        return own
    if len(widths := set(team.share(own.features))) > 1:
        raise MismatchError(f"encode gives the ranks {sorted(widths)} features; use one encoder")
    pooled = Ranking(own.features, own.k, own.device)
    best, counts = own.best().to("cpu"), own.counts.cpu()
    for part in range(team.size):
        mine = best.at(best.features % team.size == part), counts[part :: team.size].clone()
        for firings, fired in team.share(mine):
            pooled.add(firings.to(own.device))
            pooled.counts[part :: team.size] += fired.to(own.device)
    return pooled
