import pytest

from actfeed._torch.files import load_torch_file
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.importers import rows as source_rows
from actfeed_storage.tools.importers.importing import import_store
from actfeed_storage.tools.importers.inputs import Settings
from actfeed_storage.tools.importers.task import Task
from actfeed_storage.write.rows import WriteOptions


@pytest.fixture(autouse=True)
def pieces_smaller_than_a_sequence(monkeypatch):
    monkeypatch.setattr(source_rows, "_PIECE_ROWS", 3)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def notes():
    return []


@pytest.fixture
def imported(tmp_path, notes):
    """Imports paths, and gives the store's arrays with its item ends under `None`."""

    def run(*paths, overwrite=False, **settings):
        options = WriteOptions(chunk_rows=4, shard_rows=32)
        task = Task(tmp_path / "out.zarr", options, overwrite, note=notes.append)
        import_store(list(map(str, paths)), task, load_torch_file, Settings(**settings))
        store = open_store(task.root)
        arrays = {name: store.reader(name).read_rows(0, store.rows) for name in store.arrays}
        return arrays | {None: store.item_ends(store.items).tolist() if store.items else []}

    return run
