"""Reads a corpus: `records` from files and objects, and `documents` from those records."""

from actfeed._harvest.corpus.datasets import open_dataset
from actfeed._harvest.corpus.documents import Corpus, Document
from actfeed._harvest.corpus.files import FileRecords
from actfeed._harvest.corpus.folders import Paths, find_files
from actfeed._harvest.corpus.objects import ObjectRecords, is_table
from actfeed._harvest.corpus.records import Record, Records, first_field

__all__ = [
    "Corpus",
    "Document",
    "FileRecords",
    "ObjectRecords",
    "Paths",
    "Record",
    "Records",
    "find_files",
    "first_field",
    "is_table",
    "open_dataset",
]
