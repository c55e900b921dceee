"""The notebook's display and the saved page, as Chromium shows them."""

import shutil

import numpy as np
import pytest
import torch

import actfeed
from actfeed._top import examples
from tests.tiny_models import WORDS, tiny_tokenizer

MARKUP = [
    "</script><script>document.title='ran'</script>",
    "<img src=x onerror=\"document.title='ran'\">",
    "<!-- &amp; $x$ /* data */",
]
VOCABULARY = [*WORDS[:5], *MARKUP, "a\nb", *WORDS[9:]]
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def search(folder, columns, encode, k):
    """The feed is closed by the time that the result is shown."""
    with actfeed.Writer(folder / "s") as writer:
        writer.append(columns)
    with actfeed.Feed(folder / "s", arrays="x") as feed:
        return actfeed.top_examples(feed, encode, k=k, tokenizer=tiny_tokenizer(words=VOCABULARY))


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    """Feature `n` fires on token `n`, more in later rows. The last five tokens occur once."""
    tokens = np.array([*range(4, 45)] * 10 + [*range(45, 50)])
    x = np.eye(50, dtype="f4")[tokens] * np.arange(1, len(tokens) + 1, dtype="f4")[:, None]
    return search(tmp_path_factory.mktemp("top"), {"x": x, "token": tokens}, lambda x: x, 3)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens `tmp_path / "page.html"`, which must raise no error and ask for nothing more."""
    page, faults, address = browser.new_page(offline=True), [], (tmp_path / "page.html").as_uri()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == address or faults.append(request.url))

    def opened():
        page.goto(address)
        page.wait_for_selector(".feature")
        return page

    yield opened
    page.close()
    assert faults == []


def listed(page):
    return [int(name.split()[1]) for name in page.locator(".feature b").all_text_contents()]


def test_a_notebook_gets_the_first_features_as_escaped_text(top):
    cell = top._repr_html_()
    assert "Feature 19<" in cell
    assert "Feature 20<" not in cell
    assert "&lt;img src=x" in cell
    assert "<img" not in cell
    assert "<script" not in cell


def test_characters_that_break_or_reverse_a_line_are_spelled_out(top):
    one = top[10]
    one.tokenizer = tiny_tokenizer(words=[*WORDS[:10], "a\x85\u2028\u202eb", *WORDS[11:]])
    assert "> a⟨U+0085⟩⟨U+2028⟩⟨U+202E⟩b</mark>" in one._repr_html_()


def test_a_page_that_cannot_be_written_is_a_storage_error(top, tmp_path):
    with pytest.raises(actfeed.errors.StorageError, match="choose another file"):
        top.save_html(tmp_path)


def test_a_tokenizer_that_was_forgotten_can_be_given_afterwards(top):
    one = top[10]
    one.tokenizer = None
    with pytest.raises(ValueError, match="does not name its tokenizer"):
        one._repr_html_()
    one.tokenizer = top.tokenizer
    assert "> w10</mark>" in one._repr_html_()


def test_rows_without_tokens_are_shown_by_their_ids(tmp_path):
    top = search(tmp_path, {"x": np.eye(4, dtype="f4")[::-1]}, lambda x: x, 2)
    assert ">row 3</mark>" in top[0]._repr_html_()


def test_a_page_that_no_browser_could_open_is_refused(top, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_PAGE_TOKENS", 1000)
    with pytest.raises(actfeed.errors.LimitError, match="some features at a time"):
        top.save_html(tmp_path / "page.html")
    top[:10].save_html(tmp_path / "page.html")


@pytest.mark.slow
@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_corpus_stays_text(top, visit, tmp_path, in_notebook):
    if in_notebook:
        (tmp_path / "page.html").write_text(top[4:9]._repr_html_(), "utf-8-sig")
    else:
        top[4:9].save_html(tmp_path / "page.html", title=MARKUP[0])
    page = visit()
    assert page.title() == ("" if in_notebook else MARKUP[0])
    assert page.locator("img").count() == 0
    firsts = page.locator(".feature > .example:nth-child(2)")
    tokens = firsts.locator("mark").all_text_contents()
    assert tokens == [f" {word}" for word in ("café", *MARKUP, "a↵b")]
    assert firsts.locator(".value").all_text_contents() == ["370", "371", "372", "373", "374"]
    assert firsts.last.text_content().endswith(f"w44 café {' '.join(MARKUP)} a↵b w9 w10 w11 w12")
    assert "fires on 2.41% of rows" in page.locator(".feature").first.text_content()


@pytest.mark.slow
def test_the_search_the_histogram_and_the_order_choose_the_features(top, visit, tmp_path):
    top.save_html(tmp_path / "page.html", before=1, after=1)
    page = visit()
    page.fill("#search", "W30")
    assert listed(page) == [30, 29, 31]
    page.fill("#search", "2")  # A feature's number comes before the text that holds it.
    assert listed(page)[:2] == [2, 12]
    page.fill("#search", ".*")
    assert page.text_content("#status") == "0 features"
    page.fill("#search", "")

    bars = page.locator("#histogram button:enabled")
    assert [bar.get_attribute("title") for bar in bars.all()] == [
        "5 features on 0.237% to 0.316% of rows",
        "41 features on 2.37% to 3.16% of rows",
    ]
    bars.first.click()
    assert listed(page) == [45, 46, 47, 48, 49]
    page.select_option("#order", "strong")
    assert listed(page) == [49, 48, 47, 46, 45]
    bars.first.click()
    assert page.text_content("#status") == "50 features"


@pytest.mark.slow
def test_a_large_page_builds_features_only_as_they_are_scrolled_to(visit, tmp_path):
    torch.manual_seed(0)
    weights, x = torch.randn(8, 40_000), torch.randn(200, 8)
    columns = {"x": x, "token": np.arange(200) % 40 + 10}
    search(tmp_path, columns, lambda x: x @ weights, 8).save_html(tmp_path / "page.html")
    page = visit()
    assert page.text_content("#status") == "40,000 features"
    assert listed(page) == list(range(20))
    page.locator("#more").scroll_into_view_if_needed()
    page.wait_for_selector("text=Feature 39")
    assert listed(page) == list(range(40))
    page.fill("#search", "39999")
    assert listed(page) == [39999]
