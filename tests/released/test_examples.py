"""The manual's Python examples run as written. Those on new kinds and methods have tests of their own."""

import re
import shutil
import tarfile

import pytest

from support.commands import run_command
from support.paths import REPOSITORY_ROOT
from support.released import ARCHIVE, PHOTOS

# Each script is a page's examples in order, followed by assertions on the names that they define.
ASSERTIONS = {
    "age-model.md": "assert face.age_low <= face.age <= face.age_high < 40",
    "dataset.md": """
batches = list(stock_loader)
assert sorted(age for _, (ages, _) in batches for age in ages.tolist()) == sorted(faces.records["age_min"].to_pylist())
assert batches[0][0].shape[1:] == (112, 112, 3) and max(len(batch[0]) for batch in batches) > 1
assert sorted(row for batch in loader for row in batch["row"].tolist()) == list(range(len(faces)))
assert images.shape == (min(64, len(faces)), 224, 224, 3)
""",
}


def list_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_every_page_with_examples_is_run():
    pages = (REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md"))
    assert {page.name for page in pages if list_examples(page)} == {*ASSERTIONS, "new-kinds.md", "own-models.md"}


@pytest.mark.parametrize("page_name", ASSERTIONS)
def test_examples_run_on_released_workspace(tmp_path, page_name):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    shutil.copy(tmp_path / PHOTOS[0], tmp_path / "a.jpg")
    script = "\n".join([*list_examples(REPOSITORY_ROOT / "docs" / page_name), ASSERTIONS[page_name]])
    run_command(tmp_path, "python", "-c", script.replace("path/to/workspace", "."))
