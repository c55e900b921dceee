"""Collects the values of a source's columns of text, which become columns with named values."""

from actfeed_proto.errors import LimitError
from actfeed_storage.tools.importers.deferred import whole
from actfeed_storage.tools.importers.inputs import Contents, is_text
from actfeed_storage.write.names import Codebook


class Labels:
    def __init__(self) -> None:
        self.books: dict[str, Codebook] = {}
        self.too_many: set[str] = set()
        """The columns whose values are more than a store can name, such as whole prompts."""

    def add(self, contents: Contents) -> None:
        for column, values in contents.arrays.items():
            if is_text(values) and column not in self.too_many:
                text = whole(values)
                if text.ndim > 1 and not text.strides[-1]:  # One value, repeated over a sequence.
                    text = text[..., :1]
                try:
                    self.books.setdefault(column, Codebook(column)).codes(text.flat)
                except LimitError:
                    del self.books[column]
                    self.too_many.add(column)
