from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reply(_message.Message):
    __slots__ = ("data", "parcel", "heartbeat", "warning", "ring", "store", "feed", "moments", "bulk", "span")
    DATA_FIELD_NUMBER: _ClassVar[int]
    PARCEL_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    RING_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    FEED_FIELD_NUMBER: _ClassVar[int]
    MOMENTS_FIELD_NUMBER: _ClassVar[int]
    BULK_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    parcel: Parcel
    heartbeat: Heartbeat
    warning: str
    ring: Ring
    store: StoreInfo
    feed: FeedInfo
    moments: Moments
    bulk: Bulk
    span: Span
    def __init__(self, data: _Optional[bytes] = ..., parcel: _Optional[_Union[Parcel, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., warning: _Optional[str] = ..., ring: _Optional[_Union[Ring, _Mapping]] = ..., store: _Optional[_Union[StoreInfo, _Mapping]] = ..., feed: _Optional[_Union[FeedInfo, _Mapping]] = ..., moments: _Optional[_Union[Moments, _Mapping]] = ..., bulk: _Optional[_Union[Bulk, _Mapping]] = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("stalled", "writer_gone")
    STALLED_FIELD_NUMBER: _ClassVar[int]
    WRITER_GONE_FIELD_NUMBER: _ClassVar[int]
    stalled: bool
    writer_gone: str
    def __init__(self, stalled: bool = ..., writer_gone: _Optional[str] = ...) -> None: ...

class ListStoresRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListStoresResponse(_message.Message):
    __slots__ = ("stores",)
    STORES_FIELD_NUMBER: _ClassVar[int]
    stores: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stores: _Optional[_Iterable[str]] = ...) -> None: ...

class DescribeStoreRequest(_message.Message):
    __slots__ = ("store", "arrays", "commit_at")
    STORE_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_AT_FIELD_NUMBER: _ClassVar[int]
    store: str
    arrays: _containers.RepeatedScalarFieldContainer[str]
    commit_at: int
    def __init__(self, store: _Optional[str] = ..., arrays: _Optional[_Iterable[str]] = ..., commit_at: _Optional[int] = ...) -> None: ...

class StoreInfo(_message.Message):
    __slots__ = ("rows", "items", "finished", "arrays", "provenance", "commits", "names")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    PROVENANCE_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    rows: int
    items: int
    finished: bool
    arrays: _containers.RepeatedCompositeFieldContainer[ArrayInfo]
    provenance: str
    commits: _containers.RepeatedScalarFieldContainer[int]
    names: Names
    def __init__(self, rows: _Optional[int] = ..., items: _Optional[int] = ..., finished: bool = ..., arrays: _Optional[_Iterable[_Union[ArrayInfo, _Mapping]]] = ..., provenance: _Optional[str] = ..., commits: _Optional[_Iterable[int]] = ..., names: _Optional[_Union[Names, _Mapping]] = ...) -> None: ...

class Names(_message.Message):
    __slots__ = ("columns",)
    class List(_message.Message):
        __slots__ = ("names",)
        NAMES_FIELD_NUMBER: _ClassVar[int]
        names: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Names.List
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Names.List, _Mapping]] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.MessageMap[str, Names.List]
    def __init__(self, columns: _Optional[_Mapping[str, Names.List]] = ...) -> None: ...

class ArrayInfo(_message.Message):
    __slots__ = ("name", "dtype", "row_shape", "activation", "quantization")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROW_SHAPE_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    row_shape: _containers.RepeatedScalarFieldContainer[int]
    activation: bool
    quantization: Quantization
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., row_shape: _Optional[_Iterable[int]] = ..., activation: bool = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ...) -> None: ...

class Quantization(_message.Message):
    __slots__ = ("bits", "centre")
    BITS_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    bits: int
    centre: bytes
    def __init__(self, bits: _Optional[int] = ..., centre: _Optional[bytes] = ...) -> None: ...

class SubsetPiece(_message.Message):
    __slots__ = ("store", "form", "size", "data")
    STORE_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    store: str
    form: str
    size: int
    data: bytes
    def __init__(self, store: _Optional[str] = ..., form: _Optional[str] = ..., size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class PutSubsetResponse(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: str
    def __init__(self, digest: _Optional[str] = ...) -> None: ...

class FeedSpec(_message.Message):
    __slots__ = ("store", "outputs", "batch_size", "seed", "shuffle", "subset_digest", "subset_name", "where", "by_item", "store_rows", "store_items", "identity", "fingerprint", "follow", "weights_column", "weights_digest")
    STORE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SUBSET_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SUBSET_NAME_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    BY_ITEM_FIELD_NUMBER: _ClassVar[int]
    STORE_ROWS_FIELD_NUMBER: _ClassVar[int]
    STORE_ITEMS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_COLUMN_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    store: str
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    batch_size: int
    seed: int
    shuffle: Shuffle
    subset_digest: str
    subset_name: str
    where: str
    by_item: bool
    store_rows: int
    store_items: int
    identity: str
    fingerprint: str
    follow: Follow
    weights_column: str
    weights_digest: str
    def __init__(self, store: _Optional[str] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., batch_size: _Optional[int] = ..., seed: _Optional[int] = ..., shuffle: _Optional[_Union[Shuffle, _Mapping]] = ..., subset_digest: _Optional[str] = ..., subset_name: _Optional[str] = ..., where: _Optional[str] = ..., by_item: bool = ..., store_rows: _Optional[int] = ..., store_items: _Optional[int] = ..., identity: _Optional[str] = ..., fingerprint: _Optional[str] = ..., follow: _Optional[_Union[Follow, _Mapping]] = ..., weights_column: _Optional[str] = ..., weights_digest: _Optional[str] = ...) -> None: ...

class Follow(_message.Message):
    __slots__ = ("span_rows", "after_rows", "medians")
    class MediansEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SPAN_ROWS_FIELD_NUMBER: _ClassVar[int]
    AFTER_ROWS_FIELD_NUMBER: _ClassVar[int]
    MEDIANS_FIELD_NUMBER: _ClassVar[int]
    span_rows: int
    after_rows: int
    medians: _containers.ScalarMap[str, str]
    def __init__(self, span_rows: _Optional[int] = ..., after_rows: _Optional[int] = ..., medians: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Mark(_message.Message):
    __slots__ = ("epoch", "slot", "entry", "store_rows", "identity")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    STORE_ROWS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    slot: int
    entry: int
    store_rows: int
    identity: str
    def __init__(self, epoch: _Optional[int] = ..., slot: _Optional[int] = ..., entry: _Optional[int] = ..., store_rows: _Optional[int] = ..., identity: _Optional[str] = ...) -> None: ...

class SpanRequest(_message.Message):
    __slots__ = ("feed", "mark", "wait", "columns")
    class Wait(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NOT_AT_ALL: _ClassVar[SpanRequest.Wait]
        UNTIL_COMMITTED: _ClassVar[SpanRequest.Wait]
        UNTIL_HELD: _ClassVar[SpanRequest.Wait]
    NOT_AT_ALL: SpanRequest.Wait
    UNTIL_COMMITTED: SpanRequest.Wait
    UNTIL_HELD: SpanRequest.Wait
    FEED_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    feed: FeedSpec
    mark: Mark
    wait: SpanRequest.Wait
    columns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, feed: _Optional[_Union[FeedSpec, _Mapping]] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., wait: _Optional[_Union[SpanRequest.Wait, str]] = ..., columns: _Optional[_Iterable[str]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start_row", "stop_row", "count", "rows", "last", "store_rows", "identity", "digest", "ended", "held_from", "lead_rows")
    START_ROW_FIELD_NUMBER: _ClassVar[int]
    STOP_ROW_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    STORE_ROWS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    HELD_FROM_FIELD_NUMBER: _ClassVar[int]
    LEAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    start_row: int
    stop_row: int
    count: int
    rows: int
    last: bool
    store_rows: int
    identity: str
    digest: str
    ended: bool
    held_from: int
    lead_rows: int
    def __init__(self, start_row: _Optional[int] = ..., stop_row: _Optional[int] = ..., count: _Optional[int] = ..., rows: _Optional[int] = ..., last: bool = ..., store_rows: _Optional[int] = ..., identity: _Optional[str] = ..., digest: _Optional[str] = ..., ended: bool = ..., held_from: _Optional[int] = ..., lead_rows: _Optional[int] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("store", "follower", "run", "who", "row", "waiting", "lease_seconds", "closed")
    STORE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    WHO_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    store: str
    follower: str
    run: str
    who: str
    row: int
    waiting: bool
    lease_seconds: float
    closed: bool
    def __init__(self, store: _Optional[str] = ..., follower: _Optional[str] = ..., run: _Optional[str] = ..., who: _Optional[str] = ..., row: _Optional[int] = ..., waiting: bool = ..., lease_seconds: _Optional[float] = ..., closed: bool = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("arrays", "stacked")
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    STACKED_FIELD_NUMBER: _ClassVar[int]
    arrays: _containers.RepeatedScalarFieldContainer[str]
    stacked: bool
    def __init__(self, arrays: _Optional[_Iterable[str]] = ..., stacked: bool = ...) -> None: ...

class Shuffle(_message.Message):
    __slots__ = ("mode", "window_rows", "block_rows", "lanes")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        AUTO: _ClassVar[Shuffle.Mode]
        NONE: _ClassVar[Shuffle.Mode]
        GLOBAL: _ClassVar[Shuffle.Mode]
        WINDOW: _ClassVar[Shuffle.Mode]
    AUTO: Shuffle.Mode
    NONE: Shuffle.Mode
    GLOBAL: Shuffle.Mode
    WINDOW: Shuffle.Mode
    MODE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_ROWS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_ROWS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    mode: Shuffle.Mode
    window_rows: int
    block_rows: int
    lanes: int
    def __init__(self, mode: _Optional[_Union[Shuffle.Mode, str]] = ..., window_rows: _Optional[int] = ..., block_rows: _Optional[int] = ..., lanes: _Optional[int] = ...) -> None: ...

class FeedInfo(_message.Message):
    __slots__ = ("spec", "outputs", "count", "rows", "selection", "order_version", "advice", "names", "arrays_digest")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    ORDER_VERSION_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    spec: FeedSpec
    outputs: _containers.RepeatedCompositeFieldContainer[ArrayInfo]
    count: int
    rows: int
    selection: str
    order_version: int
    advice: _containers.RepeatedScalarFieldContainer[str]
    names: Names
    arrays_digest: str
    def __init__(self, spec: _Optional[_Union[FeedSpec, _Mapping]] = ..., outputs: _Optional[_Iterable[_Union[ArrayInfo, _Mapping]]] = ..., count: _Optional[int] = ..., rows: _Optional[int] = ..., selection: _Optional[str] = ..., order_version: _Optional[int] = ..., advice: _Optional[_Iterable[str]] = ..., names: _Optional[_Union[Names, _Mapping]] = ..., arrays_digest: _Optional[str] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("start", "credit")
    START_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    start: Start
    credit: Credit
    def __init__(self, start: _Optional[_Union[Start, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("feed", "epoch", "batch", "share", "parcel_batches", "ring_slots", "run", "bulk_connections", "mark", "quantized")
    FEED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    PARCEL_BATCHES_FIELD_NUMBER: _ClassVar[int]
    RING_SLOTS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    BULK_CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    feed: FeedSpec
    epoch: int
    batch: int
    share: Share
    parcel_batches: int
    ring_slots: int
    run: str
    bulk_connections: int
    mark: Mark
    quantized: bool
    def __init__(self, feed: _Optional[_Union[FeedSpec, _Mapping]] = ..., epoch: _Optional[int] = ..., batch: _Optional[int] = ..., share: _Optional[_Union[Share, _Mapping]] = ..., parcel_batches: _Optional[int] = ..., ring_slots: _Optional[int] = ..., run: _Optional[str] = ..., bulk_connections: _Optional[int] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., quantized: bool = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("start", "stop", "parts")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    parts: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., parts: _Optional[int] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("parcels", "slots", "batches", "waited_seconds", "ready_batches", "step")
    PARCELS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    READY_BATCHES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    parcels: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    batches: int
    waited_seconds: float
    ready_batches: int
    step: int
    def __init__(self, parcels: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ..., batches: _Optional[int] = ..., waited_seconds: _Optional[float] = ..., ready_batches: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Ring(_message.Message):
    __slots__ = ("socket", "ticket", "slots", "slot_bytes")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    SLOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: bytes
    slots: int
    slot_bytes: int
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[bytes] = ..., slots: _Optional[int] = ..., slot_bytes: _Optional[int] = ...) -> None: ...

class Bulk(_message.Message):
    __slots__ = ("port", "greeting", "tickets")
    PORT_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    port: int
    greeting: bytes
    tickets: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, port: _Optional[int] = ..., greeting: _Optional[bytes] = ..., tickets: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Parcel(_message.Message):
    __slots__ = ("epoch", "batch", "rows", "items", "offsets", "size", "slot", "in_ring", "in_bulk", "cache_hits", "cache_misses")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    IN_RING_FIELD_NUMBER: _ClassVar[int]
    IN_BULK_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    CACHE_MISSES_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    batch: int
    rows: _containers.RepeatedScalarFieldContainer[int]
    items: _containers.RepeatedScalarFieldContainer[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    size: int
    slot: int
    in_ring: bool
    in_bulk: bool
    cache_hits: int
    cache_misses: int
    def __init__(self, epoch: _Optional[int] = ..., batch: _Optional[int] = ..., rows: _Optional[_Iterable[int]] = ..., items: _Optional[_Iterable[int]] = ..., offsets: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., slot: _Optional[int] = ..., in_ring: bool = ..., in_bulk: bool = ..., cache_hits: _Optional[int] = ..., cache_misses: _Optional[int] = ...) -> None: ...

class RowIdsRequest(_message.Message):
    __slots__ = ("feed", "epoch", "batch", "mark")
    FEED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    feed: FeedSpec
    epoch: int
    batch: int
    mark: Mark
    def __init__(self, feed: _Optional[_Union[FeedSpec, _Mapping]] = ..., epoch: _Optional[int] = ..., batch: _Optional[int] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ...) -> None: ...

class GatherRequest(_message.Message):
    __slots__ = ("feed", "row_ids", "quantized", "arrays_digest")
    FEED_FIELD_NUMBER: _ClassVar[int]
    ROW_IDS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    feed: FeedSpec
    row_ids: bytes
    quantized: bool
    arrays_digest: str
    def __init__(self, feed: _Optional[_Union[FeedSpec, _Mapping]] = ..., row_ids: _Optional[bytes] = ..., quantized: bool = ..., arrays_digest: _Optional[str] = ...) -> None: ...

class MomentsRequest(_message.Message):
    __slots__ = ("feed", "array", "sample", "cached_only")
    FEED_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    CACHED_ONLY_FIELD_NUMBER: _ClassVar[int]
    feed: FeedSpec
    array: str
    sample: int
    cached_only: bool
    def __init__(self, feed: _Optional[_Union[FeedSpec, _Mapping]] = ..., array: _Optional[str] = ..., sample: _Optional[int] = ..., cached_only: bool = ...) -> None: ...

class Moments(_message.Message):
    __slots__ = ("rows", "sampled", "row_shape", "mean", "variance", "mean_norm", "mean_squared_norm")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    ROW_SHAPE_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    VARIANCE_FIELD_NUMBER: _ClassVar[int]
    MEAN_NORM_FIELD_NUMBER: _ClassVar[int]
    MEAN_SQUARED_NORM_FIELD_NUMBER: _ClassVar[int]
    rows: int
    sampled: bool
    row_shape: _containers.RepeatedScalarFieldContainer[int]
    mean: bytes
    variance: bytes
    mean_norm: bytes
    mean_squared_norm: bytes
    def __init__(self, rows: _Optional[int] = ..., sampled: bool = ..., row_shape: _Optional[_Iterable[int]] = ..., mean: _Optional[bytes] = ..., variance: _Optional[bytes] = ..., mean_norm: _Optional[bytes] = ..., mean_squared_norm: _Optional[bytes] = ...) -> None: ...
