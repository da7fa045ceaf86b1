"""The manual agrees with the code."""

import re
import runpy

import pytest

from ageline.schemas.reasons import Reason
from support.paths import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]


def test_generated_pages_are_current():
    for name, expected in runpy.run_path(DOCS_DIRECTORY / "generate.py")["generate_pages"]().items():
        assert (DOCS_DIRECTORY / name).read_text() == expected, "Run `make docs`."


@pytest.mark.parametrize("name", ["commands", "settings", "api"])
def test_every_reference_entry_has_description(name):
    assert not re.findall(r"^.*\|  \|$", (DOCS_DIRECTORY / f"reference/{name}.md").read_text(), re.MULTILINE)


def test_every_reject_reason_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (DOCS_DIRECTORY / "cleaning.md").read_text(), re.MULTILINE)
    assert set(documented) == set(Reason)


def test_source_paths_in_manual_exist():
    pattern = r"\b(?:benchmarks|cli|datasets|flows|reports|schemas|tests|training)/[\w/]+\.py\b"
    paths = {path for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert paths
    assert not {path for path in paths if not (REPOSITORY_ROOT / path).is_file()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
