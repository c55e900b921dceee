"""Reads a corpus: `records` from files and objects, and `documents` from those records."""

from actfeed._harvest.corpus.datasets import Dataset, open_dataset
from actfeed._harvest.corpus.documents import Corpus, Document
from actfeed._harvest.corpus.files import FileRecords
from actfeed._harvest.corpus.folders import Paths, find_files, find_media
from actfeed._harvest.corpus.objects import ObjectRecords, is_table
from actfeed._harvest.corpus.records import Record, Records, first_field
from actfeed._harvest.corpus.sources import Media, MediaCorpus, TargetCorpus, undecoded

__all__ = [
    "Corpus",
    "Dataset",
    "Document",
    "FileRecords",
    "Media",
    "MediaCorpus",
    "ObjectRecords",
    "Paths",
    "Record",
    "Records",
    "TargetCorpus",
    "find_files",
    "find_media",
    "first_field",
    "is_table",
    "open_dataset",
    "undecoded",
]
