"""The kind `photos`: a directory or archive of photos without labels."""

from ...schemas.record import Hint, Label
from .base import Entry
from .text_labels import TextLabelKind


class PhotosKind(TextLabelKind):
    max_loss = 0.75  # A photo collection also has landscapes and groups.

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        return self.parse_entry(entry)

    def fits(self) -> bool:
        """Return False: any photos would fit, so `add` selects this kind only after ruling out labels."""
        return False

    def explain_layout(self) -> list[str]:
        if self.source.given:
            return []
        return ["The photos are read as unlabelled. If their paths contain ages, pass --pattern instead."]
