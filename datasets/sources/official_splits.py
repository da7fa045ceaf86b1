"""Determines which inputs of a source have a fixed split: from its `split` setting, its labels or its paths."""

import re
from collections import Counter
from functools import lru_cache

from ...schemas.errors import AgelineError
from ...schemas.record import Split
from ...schemas.sources import SPLIT_SPELLINGS, Source
from ..tables.labels import AmbiguousColumnError, normalize_cell

SPLIT_COLUMN_ALIASES = ("datasplit", "datasetsplit", "officialsplit", "splitname", "traintest", "traintestsplit")
# These names also have other meanings, so `add` selects such a column only if it holds names of splits.
GENERIC_SPLIT_COLUMN_NAMES = ("set", "subset", "partition", "usage", "phase", "dataset", "fold", "stage", "mode")


def parse_split(cell: str) -> Split | None:
    """Return the split that `cell` names, or None if it is empty. Raise AmbiguousColumnError for any other text."""
    text = normalize_cell(cell)
    split = find_split_in_name(text) if text else None
    if text and not split:
        raise AmbiguousColumnError(
            "split",
            f"the split {text[:100]!r} is not train, val or test. Define it, as in --code split:{text[:20]}=train, "
            "or pass --split hash to ignore the column",
        )
    return split


@lru_cache(4096)
def find_split_in_name(name: str) -> Split | None:
    """Return the split that a name such as `Testing`, `train_images` or `gt_avg_valid.csv` refers to, if only one."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits: set[Split] = {split for word in words if (split := SPLIT_SPELLINGS.get(word.removesuffix("set")))}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def find_path_splits(paths: list[str]) -> list[Split | None]:
    """Return the split of each path's outermost component that names one, ignoring components that all paths share."""
    components_by_path = {path: path.split("/") for path in paths}
    columns = zip(*components_by_path.values(), strict=False)
    shared_count = next((index for index, names in enumerate(columns) if len(set(names)) > 1), None)
    split_by_path: dict[str, Split | None] = {
        path: _find_first_split(components[shared_count:])
        for path, components in components_by_path.items()
        if shared_count is not None
    }
    return [split_by_path.get(path) for path in paths]


def _find_first_split(names: list[str]) -> Split | None:
    for name in names:
        if split := find_split_in_name(name):
            return split
    return None


class FixedSplitCollector:
    """Collects what each input's label and path say about its split."""

    def __init__(self, source_name: str, source: Source) -> None:
        self._source_name = source_name
        self._setting = source.split
        self.reads_official_split = source.split in (None, "official")
        self._labeled_splits: dict[str, Split] = {}
        self._paths: dict[str, str] = {}
        self._input_count = 0

    def add_input(self, key: str, labeled_split: Split | None, path: str) -> None:
        """Record an input. `path` joins the name of its table, if any, and its file's directory."""
        self._input_count += 1
        if self._setting in ("train", "val", "test"):
            labeled_split = self._setting
        if labeled_split:
            self._labeled_splits[key] = labeled_split
        if self.reads_official_split and _find_first_split(path.split("/")):
            self._paths[key] = path

    def get_splits_by_key(self) -> dict[str, Split]:
        """Return the fixed splits. Raise AgelineError if the setting is `official` and the source has no such split.

        Paths count only if they name several splits, and cover most inputs: a directory may be a person called Val.
        """
        path_splits = zip(self._paths, find_path_splits(list(self._paths.values())), strict=True)
        splits_by_key: dict[str, Split] = {key: split for key, split in path_splits if split}
        split_counts = Counter(splits_by_key.values())
        if len(split_counts) > 1 and 2 * split_counts.total() > self._input_count:
            return splits_by_key | self._labeled_splits
        if self._setting == "official" and not self._labeled_splits:
            raise AgelineError(
                f"sources.{self._source_name}.split is official, but the source has neither a `split` column nor "
                "directories such as train/ and test/. Name the column with --column split=HEADING, or set split to "
                "hash, train, val or test."
            )
        return self._labeled_splits
