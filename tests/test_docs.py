"""The manual's code runs, and its links lead somewhere."""

import gc
import re

import numpy as np
import pytest

import actfeed
from tests.docs import PAGES, python_blocks


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=name)
def test_a_pages_code_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = np.arange(20_000)
    resid = np.random.default_rng(0).normal(size=(len(ids), 64)).astype(np.float16)
    norm = np.linalg.norm(resid.astype(np.float32), axis=1)
    columns = {"token": ids % 997, "doc": ids // 100, "position": ids % 100}
    with actfeed.Writer("acts.zarr") as writer:
        rows = {"resid": resid, "norm": norm, "special": ids % 100 == 0}
        writer.append({**rows, **columns}, lengths=[100] * 200)
    namespace = {"__name__": "manual"}
    try:
        for index, block in enumerate(python_blocks(page)):
            exec(compile(block, f"{page.name}, block {index + 1}", "exec"), namespace)
    finally:
        for value in namespace.values():
            if isinstance(value, actfeed.Feed):
                value.close()
        namespace.clear()
        gc.collect()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []
