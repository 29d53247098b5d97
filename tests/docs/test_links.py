"""Every relative link in the manual resolves to a file, and every anchor to a heading."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.commands import PROJECT_ROOT

PAGE_PATHS = [PROJECT_ROOT / "README.md", PROJECT_ROOT / "CHANGELOG.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]
LINK_PATTERN = re.compile(r"""(?:\]\(|\b(?:src|href)="|^\[[^\]]+\]: +)([^\s)"]+)""", re.M)


def read_prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def list_anchors(page):
    """Returns the anchors that GitHub generates for `page`. Duplicate headings get the suffixes -1, -2 and so on."""
    headings = re.findall(r"^#+ +(.*?) *$", read_prose(page), re.M)
    names = [re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {
        f"{name}-{repeat_count}" if (repeat_count := names[:index].count(name)) else name
        for index, name in enumerate(names)
    }


def find_broken_links(page):
    for link in LINK_PATTERN.findall(re.sub(r"`[^`]*`", "", read_prose(page))):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (
            url.fragment and target.suffix == ".md" and url.fragment not in list_anchors(target)
        ):
            yield link


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(find_broken_links(page)) == []


def test_missing_file_or_heading_is_reported(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# Tune's `a_b`\n## Two\n## Two\n```sh\n# comment\n[code](no.md)\n```\n"
        "[ok](#tunes-a_b) [`ok`](a.md#two-1) [web](https://example.org/no) `[code](no.md)`\n"
        '[file](b.md) [heading](a.md#comment) <img src="c.png">\n'
    )
    assert list(find_broken_links(page)) == ["b.md", "a.md#comment", "c.png"]
