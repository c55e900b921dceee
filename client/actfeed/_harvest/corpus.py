"""Reads documents from files, Hugging Face datasets and Python iterables."""

import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple

from actfeed._core.arguments import no_effect, warn
from actfeed._core.arrays import to_numpy
from actfeed._harvest.lines import DECOMPRESSORS, read_lines
from actfeed._harvest.settings import Settings
from actfeed._harvest.vocabulary import RECORD, recorded_tokenizer, tokenizer_beside
from actfeed_proto.errors import InvalidArgumentError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import Array
from actfeed_storage.base.extras import import_extra
from actfeed_storage.tools.importers import masks
from actfeed_storage.tools.importers.files import natural_order

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_FIELDS = ("text", "input_ids", "tokens")
_TEXT, _JSON, _PARQUET = (".txt", ".text"), (".jsonl", ".ndjson", ".json"), (".parquet",)


class Document(NamedTuple):
    where: str
    """Locates the document in an error message."""
    content: str | Array
    """Text, or token ids."""
    masked: bool = False
    """A mask has already removed the padding."""
    unclear_mask: tuple[str, Array] | None = None
    """The name and the values of a mask that may or may not mark padding."""
    made_by: str | None = None
    """The tokenizer that made the ids, if their dataset records it."""


class Dataset(NamedTuple):
    records: Any
    made_by: str | None


def find_files(paths: Paths) -> list[Path]:
    """The files in the order given. A folder stands for the corpus files below it."""
    if isinstance(paths, set | frozenset):  # Ranks and later runs must agree on the order.
        paths = natural_order(map(Path, paths))
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        if path.is_dir():
            found += _corpus_files(path)
        elif not path.exists():
            raise NotFoundError(f"there is no file {path}; check the path")
        elif _format(path) in (*_TEXT, *_JSON, *_PARQUET, ""):
            found.append(path)
        else:
            raise InvalidArgumentError(
                f"cannot tell how to read {path}; give a .txt, .jsonl or .parquet file"
            )
    return found


def plain_bytes(paths: Sequence[Path]) -> int | None:
    """The size of these files, if that tells roughly how much text they hold."""
    if any(path.suffix.lower() in (*DECOMPRESSORS, *_PARQUET) for path in paths):
        return None
    return sum(path.stat().st_size for path in paths)


def count_documents(documents: Any) -> int | None:
    records = documents.records if isinstance(documents, Dataset) else documents
    return len(records) if isinstance(records, Sized) and not isinstance(records, Mapping) else None


def read_files(paths: Iterable[Path], settings: Settings, used: set[str]) -> Iterator[Document]:
    """The settings that make a difference, of "field" and "encoding", are added to `used`."""
    for path in paths:
        if _format(path) in _PARQUET:
            records = _parquet_records(path, settings.field)
        else:
            records = read_lines(path, settings.encoding, used)
        made_by = tokenizer_beside(path) if _format(path) in (*_JSON, *_PARQUET) else None
        for where, record in records:
            if _format(path) in _JSON:
                record = _parse_json(where, record)
            yield _document(where, record, settings.field, used)._replace(made_by=made_by)


def read_objects(documents: Any, settings: Settings, used: set[str]) -> Iterator[Document]:
    """Strings, rows of token ids or records, or columns: a table, or what a tokenizer returns."""
    made_by = None
    if isinstance(documents, Dataset):
        documents, made_by = documents
    elif isinstance(files := getattr(documents, "cache_files", None), list) and files:
        made_by = tokenizer_beside(Path(files[0]["filename"]))
    if is_table(documents) or isinstance(documents, Mapping):
        documents = _rows(documents, settings.field)
    _check_lists_documents(documents, "documents")
    for index, record in enumerate(documents):
        yield _document(f"document {index}", record, settings.field, used)._replace(made_by=made_by)


def is_table(value: object) -> bool:
    """Whether it is a table of pandas, Polars or Arrow, which iterate over their columns."""
    names = {kind.__name__ for kind in type(value).__mro__}
    return bool(names & {"DataFrame", "Table", "RecordBatch"}) and hasattr(value, "columns")


def open_dataset(name: str, config: str | None, split: str | None) -> Dataset:
    """One split of a folder that `save_to_disk` wrote, or of a dataset streamed by name."""
    datasets = import_extra("datasets", "datasets")
    wanted = "train" if split is None else split
    try:
        if not any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
            streamed = datasets.load_dataset(name, config, split=wanted, streaming=True)
            return Dataset(streamed, _tokenizer_of(name))
        dataset = datasets.load_from_disk(name)
    except (OSError, ValueError, RuntimeError) as error:
        raise NotFoundError(f"cannot load the dataset {name!r}: {error}") from error
    if config is not None:
        no_effect("dataset_config", f"{name} is a saved dataset, which has no configurations")
    if isinstance(dataset, Mapping):
        if wanted not in dataset:
            raise NotFoundError(
                f"{name} has no split {wanted!r}; it has {listing(dataset)}; "
                f"name one with {option('split=')}"
            )
        dataset = dataset[wanted]
    elif split is not None:
        no_effect("split", f"{name} was saved as a single split")
    return Dataset(dataset, _tokenizer_of(name))


def _tokenizer_of(dataset: str) -> str | None:
    if os.path.exists(dataset):
        return recorded_tokenizer(Path(dataset, RECORD))
    hub = import_extra("huggingface_hub", "datasets")
    errors = import_extra("huggingface_hub.errors", "datasets")
    try:
        return recorded_tokenizer(Path(hub.hf_hub_download(dataset, RECORD, repo_type="dataset")))
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None


def _rows(table: Any, field: str | None) -> Iterator[dict[str, Any]]:
    if is_table(table):
        present = list(table.column_names if hasattr(type(table), "to_pylist") else table.columns)
    else:
        present = list(table)
        if present and all(hasattr(split, "column_names") for split in table.values()):
            raise InvalidArgumentError(
                f"documents holds the splits {listing(map(str, present))}; "
                f"give one, as in documents[{present[0]!r}]"
            )
    names = _wanted(present, field, "documents")
    columns = [table[name] for name in names]
    for name, column in zip(names, columns, strict=True):
        _check_lists_documents(column, f"documents[{name!r}]")
    if len({len(column) for column in columns}) > 1:
        raise InvalidArgumentError(
            f"documents must hold a list under {listing(names)}, with one entry a document"
        )
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _check_lists_documents(value: Any, what: str) -> None:
    found = f"{what} is a {type(value).__name__}"
    if isinstance(value, set | frozenset):
        raise InvalidArgumentError(
            f"{found}, which has no order to number or resume by; give a list, such as sorted(...)"
        )
    wrong = (str, bytes, bytearray, Mapping, io.RawIOBase, io.BufferedIOBase)
    if isinstance(value, wrong) or is_table(value) or not isinstance(value, Iterable):
        raise InvalidArgumentError(f"{found}; give a list of documents, or name a file with files=")
    if isinstance(value, io.TextIOBase):
        warn(
            f"{what} is an open file, so each line is read as plain text, with its line ending; "
            "name the file with files= to read its records"
        )


def _corpus_files(folder: Path) -> list[Path]:
    known, others = [], []
    for path in _files_below(folder):
        if _format(path) not in (*_TEXT, *_JSON, *_PARQUET):
            others.append(path)
        elif path.name != RECORD:
            known.append(path)
    kinds = Counter(path.suffix.lower() for path in others)
    examples = {path.suffix.lower(): path.relative_to(folder) for path in reversed(others)}
    skipped = ", ".join(
        f"{examples[kind]}" + (f" and {count - 1:,} more of its kind" if count > 1 else "")
        for kind, count in kinds.most_common(10)
    )
    if not known:
        remedy = f", only {skipped}; convert them" if others else "; check the path"
        raise NotFoundError(f"{folder} holds no .txt, .jsonl or .parquet file{remedy}")
    if others:
        warn(
            f"skipped {len(others):,} of the files in {folder}: {skipped}; only .txt, .jsonl and "
            ".parquet files are read, so convert any that belong to the corpus"
        )
    return known


def _files_below(folder: Path) -> Iterator[Path]:
    for path in natural_order(p for p in folder.iterdir() if not p.name.startswith(".")):
        if path.is_dir():
            yield from _files_below(path)
        else:
            yield path


def _format(path: Path) -> str:
    compressed = path.suffix.lower() in DECOMPRESSORS
    return (path.with_suffix("") if compressed else path).suffix.lower()


def _parse_json(where: str, line: str) -> Any:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        fault = getattr(error, "msg", error)
        raise InvalidArgumentError(
            f"{where} is not valid JSON ({fault}); put one whole record on each line"
        ) from error


def _parquet_records(path: Path, field: str | None) -> Iterator[tuple[str, Any]]:
    arrow = import_extra("pyarrow", "datasets")
    try:
        with import_extra("pyarrow.parquet", "datasets").ParquetFile(path) as file:
            columns = _wanted(file.schema_arrow.names, field, str(path))
            batches = file.iter_batches(256, columns=columns)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, record {number}", record
    except (OSError, arrow.ArrowException) as error:
        raise InvalidArgumentError(f"cannot read {path} as Parquet ({error})") from error


def _wanted(present: Iterable[str], field: str | None, where: str) -> list[str]:
    """The field that holds the document, then the mask if there is one."""
    names = list(present)
    candidates = _FIELDS if field is None else (field,)
    for name in candidates:
        if name in names:
            return [name, mask] if (mask := masks.mask_name(names)) else [name]
    raise InvalidArgumentError(
        f"{where} has no field {' or '.join(map(repr, candidates))}; it has "
        f"{listing(map(str, names))}; name the right one with {option('field=')}"
    )


def _plain(value: Any) -> Any:
    """Arrow's columns give scalars of their own."""
    return value.as_py() if hasattr(value, "as_py") else value


def _document(where: str, record: Any, field: str | None, used: set[str]) -> Document:
    name, mask = "", None
    if isinstance(record := _plain(record), Mapping):
        used.add("field")
        field, *rest = _wanted(record, field, where)
        if rest:
            name, mask = rest[0], _plain(record[rest[0]])
        record = _plain(record[field])
    if isinstance(record, str):
        try:
            record.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"{where} holds half of a surrogate pair, at character {error.start + 1}; "
                "mend or remove the record"
            ) from error
        return Document(where, record)
    ids = to_numpy(record, where)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidArgumentError(
            f"{where} holds {record!r:.60}, which is neither text nor a list of token ids; "
            "mend or remove the record"
        )
    if mask is None:
        return Document(where, ids)
    if not masks.is_clear(name):
        return Document(where, ids, unclear_mask=(name, to_numpy(mask, where)))
    keep = masks.kept(name, to_numpy(mask, where))
    if keep is None or keep.shape != ids.shape:
        raise InvalidArgumentError(
            f"{where} has {len(ids):,} token ids, so its {name} must be as many zeros and ones"
        )
    return Document(where, ids[keep], masked=True)
