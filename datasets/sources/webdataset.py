"""The kind `webdataset`: samples of one photo plus label files with the same key, as img2dataset or Ageline write."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import get_args

from ...schemas.reasons import Reason, Rejected
from ...schemas.record import AgeBasis, Hint, Label
from ..file_types import PHOTO_SUFFIXES
from ..tables.formats import format_cell_value
from ..tables.header import ColumnMapping, ColumnSpec
from ..tables.labels import create_age_range_label, parse_age
from .base import Entry
from .extra_columns import check_extra_columns, match_extra_columns
from .text_labels import AGE_KEYS, LABEL_COLUMNS, TextLabelKind

# Coordinates have no aliases here. In img2dataset's output, `bbox` is the blurred region and not the face. In
# Ageline's shards, coordinates refer to the original photo and not to the crop.
WEBDATASET_COLUMNS = {**LABEL_COLUMNS, "box": (), "box_xywh": (), "landmarks": (), "age_basis": ()}
MAX_LABEL_BYTES = 2**20  # A larger member is not read as a label.


class WebdatasetKind(TextLabelKind):
    supported_settings = (*TextLabelKind.supported_settings, "columns", "extra_columns")

    def entries(self) -> Iterator[Entry]:
        members_by_key: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.files.names():
            directory, slash, base_name = name.rpartition("/")
            stem, _, suffix = base_name.partition(".")
            members_by_key[directory + slash + stem][suffix.lower()] = name
        column_spec = ColumnSpec(WEBDATASET_COLUMNS, (), self.source.columns)

        @lru_cache(64)
        def match_columns(names: tuple[str, ...]) -> dict[str, ColumnMapping]:
            return column_spec.match_columns(names) | match_extra_columns(self.source, names)

        field_names: dict[str, str] = {}
        for sample_key, members in members_by_key.items():
            photo_names = [name for name in members.values() if name.lower().endswith(PHOTO_SUFFIXES)]
            if len(photo_names) == 1:
                label_members = {suffix: name for suffix, name in members.items() if name not in photo_names}
                try:
                    fields = self._read_fields(label_members)
                    field_names |= fields if self.source.extra_columns else {}
                    cells = {
                        column_key: column.extract_value(list(fields.values()))
                        for column_key, column in match_columns(tuple(fields)).items()
                    }
                except Rejected as rejected:
                    cells = {"problem": rejected.detail}
                yield Entry(photo_names[0], photo_names[0], cells)
            elif photo_names or (len(members) > 1 and ".tar/" in sample_key.lower()):
                detail = f"the sample has {len(photo_names)} images, but must have exactly one"
                yield Entry(sample_key, "", {"problem": detail})
        if field_names:
            check_extra_columns(self.source, list(field_names), self.source.path)

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        may_lack_age = self.source.unlabelled and "problem" not in entry.cells
        if not entry.file or not (may_lack_age or {*entry.cells, *self.source.given} & {*AGE_KEYS}):
            detail = "the sample has no field named age; if its .cls or a .json key is the age, pass --column age=NAME"
            raise Rejected(Reason.BAD_LABEL, entry.cells.get("problem", detail))
        label, hint = self.parse_entry(entry)
        age_basis = entry.cells.get("age_basis")
        if age_basis in get_args(AgeBasis):  # The sample comes from an Ageline shard.
            age_min = parse_age(entry.cells.get("age_min", "")).age_min
            age_max = parse_age(entry.cells.get("age_max", "")).age_min
            bounds = create_age_range_label(age_min, age_max)
            label = replace(label, age_min=bounds.age_min, age_max=bounds.age_max, age_basis=age_basis)
            hint = replace(hint, centred=True)
        return label, hint

    def fits(self) -> bool:
        """Return whether the samples have label files. With `unlabelled` or `given`, any photo could be described."""
        return super().fits() and any(entry.cells for entry in self.sample_entries())

    def _read_fields(self, members: dict[str, str]) -> dict[str, str]:
        """Return the items of the `.json` member, and the text of each other member under its suffix."""
        fields = {}
        for suffix, name in members.items():
            file = self.files.blob(name)
            if not file or file.size > MAX_LABEL_BYTES:
                continue
            if suffix != "json":
                fields[suffix] = file.read().decode(errors="replace").strip()
                continue
            try:
                fields |= {key: format_cell_value(value) for key, value in json.loads(file.read()).items()}
            except ValueError, AttributeError, RecursionError:
                raise Rejected(Reason.BAD_LABEL, "the .json member is not a JSON object") from None
        return fields
