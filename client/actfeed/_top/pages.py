"""Examples as HTML: a notebook's cell, which runs no script, and a whole page, which does."""

import base64
import gzip
import json
from html import escape
from importlib import resources
from typing import NamedTuple

from actfeed._top.text import Line


class Contents(NamedTuple):
    """The examples of feature `i` are those from `ends[i - 1]` to `ends[i]`."""

    features: list[int]
    density: list[float]
    ends: list[int]
    values: list[float]
    line_numbers: list[int]
    """For each example, its place in `lines`."""
    lines: list[Line]


def whole_page(title: str, summary: str, contents: Contents) -> str:
    """As base64, no text of the corpus can be read as markup, whatever it holds."""
    data = json.dumps({"title": title, "summary": summary, **contents._asdict()})
    packed = base64.b64encode(gzip.compress(data.encode(), 6, mtime=0)).decode()
    page = _resource("page.html")
    for name in ("examples.css", "page.css", "page.js"):
        page = page.replace(f"/* {name} */", _resource(name))
    return page.replace("/* data */", packed)


def notebook_cell(summary: str, contents: Contents) -> str:
    """The markup is that which page.js builds, so both take their look from examples.css."""
    sections, start = [], 0
    for feature, density, end in zip(
        contents.features, contents.density, contents.ends, strict=True
    ):
        rate = f"fires on {100 * density:.3g}% of rows" if density else "never fired"
        examples = (
            _example(contents.lines[contents.line_numbers[at]], value, contents.values[start])
            for at, value in enumerate(contents.values[start:end], start)
        )
        heading = f"<b>Feature {feature}</b> <small>{rate}</small>"
        sections.append(f'<div class="feature"><div>{heading}</div>{"".join(examples)}</div>')
        start = end
    # Without the last two classes, a notebook would typeset the text between two dollar signs.
    return (
        f"<style>{_resource('examples.css')}</style>"
        '<div class="actfeed-examples tex2jax_ignore mathjax_ignore">'
        f"<p>{escape(summary)}</p>{''.join(sections)}</div>"
    )


def _example(line: Line, value: float, strongest: float) -> str:
    before, token, after, where = map(escape, line)
    return (
        f'<div class="example" title="{where}"><span class="value">{value:g}</span>'
        f'<span class="text" dir="auto"><span class="before"><span>{before}</span></span>'
        f'<span class="rest"><mark style="--strength: {value / strongest:.2f}">{token}</mark>'
        f"{after}</span></span></div>"
    )


def _resource(name: str) -> str:
    return resources.files("actfeed._top").joinpath(name).read_text("utf-8")
