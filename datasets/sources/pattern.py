"""The kind `pattern`: photos whose labels are in their paths."""

import re
from collections.abc import Iterator
from functools import cached_property

from ...schemas.config import format_unknown_value_error
from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint, Label
from ...schemas.sources import SOURCE_LABEL_NAMES
from ..file_types import PHOTO_SUFFIXES
from .base import Entry
from .text_labels import TextLabelKind

MAX_WILDCARDS = 6  # The limit on labels and `*` in one path component of a template.
_PATH_NUMBER_REGEX = r"(?<!\d)\d+(?:[.,]\d+)?(?!\d)"
_PATH_DATE_REGEX = r"(?<!\d)\d[\d.-]{3,9}(?!\d)"


class Pattern(TextLabelKind):
    """Reads each photo's labels from its path, using the source's `pattern` setting.

    The pattern is a template such as `{age}/{person}_#`, or a regular expression with named groups. It must match the
    end of the path without the suffix, ignoring case. A subclass can fix the pattern in `defaults`.
    """

    supported_settings = (*TextLabelKind.supported_settings, "pattern")
    example_path = ""
    """A matching path that messages show instead of the pattern. Set it if the pattern is hard to read."""

    def entries(self) -> Iterator[Entry]:
        """Yield an entry for each photo. Its cells are the labels in the path, or `problem` if there is no match."""
        expected_form = self.example_path or self.source.pattern
        for path in self.named(*PHOTO_SUFFIXES):
            matches = [regex.search(path.rpartition(".")[0]) for regex in self._regexes]
            cells, *alternatives = (match and match.groupdict("") for match in matches)
            if cells is None:
                detail = f"the path does not have the form {expected_form}"
                yield Entry(path, path, {"problem": detail})
            elif any(alternative != cells for alternative in alternatives):
                detail = f"the path matches {expected_form} in more than one way"
                yield Entry(path, path, {"problem": detail})
            else:
                yield Entry(path, path, cells | {"person": cells.get("person", "").replace("_", " ")})

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        """Return the label and hint of `entry`.

        Raise `Rejected` if its path has no unique match, unless a correction supplies the age.
        """
        if "problem" in entry.cells and "age" not in entry.cells:
            raise Rejected(Reason.BAD_LABEL, entry.cells["problem"])
        return self.parse_entry(entry)

    def explain_layout(self) -> list[str]:
        """Return a line that shows `example_path`, or else the pattern."""
        return [f"Labels come from paths like {self.example_path or self.source.pattern}."]

    @cached_property
    def _regexes(self) -> list[re.Pattern[str]]:
        """The compiled pattern. A template has a lazy and a greedy form, and a path is ambiguous if they disagree."""
        pattern = self.source.pattern
        if not pattern:
            raise AgelineError("The kind pattern requires the setting `pattern`, as in --pattern '{age}/{person}_#'.")
        if "(?P<" in pattern:
            expressions = [pattern]
        else:
            expressions = [_translate_template(pattern, is_lazy) for is_lazy in (True, False)]
        try:
            regexes = [re.compile(f"(?:^|/)(?:{expression})$", re.IGNORECASE | re.DOTALL) for expression in expressions]
        except re.error as error:
            raise AgelineError(f"The pattern {pattern!r} is invalid: {error.msg}.") from error
        for label_name in regexes[0].groupindex:
            if label_name not in SOURCE_LABEL_NAMES:
                detail = format_unknown_value_error("label", label_name, SOURCE_LABEL_NAMES)
                raise AgelineError(f"The pattern {pattern!r} has an {detail}")
        return regexes


def _translate_template(template: str, is_lazy: bool) -> str:
    """Return the regular expression for `template`, with lazy wildcards if `is_lazy` and greedy ones otherwise."""
    template = template.replace("\\", "/").removeprefix("./")
    if template.lower().endswith((*PHOTO_SUFFIXES, ".*")):
        template = template.rpartition(".")[0]
    if any(len(re.findall(r"[*{]", component)) > MAX_WILDCARDS for component in template.split("/")):
        raise AgelineError(
            f"The pattern {template!r} has more than {MAX_WILDCARDS} labels and wildcards in one path component."
        )
    # A hyphen after the age starts a range, unless the template has a literal hyphen there.
    if re.search(r"\{age\}[^/]*-", template):
        age_regex = rf"{_PATH_NUMBER_REGEX}\+?"
    else:
        age_regex = rf"{_PATH_NUMBER_REGEX}(?:-{_PATH_NUMBER_REGEX})?\+?"
    is_gender_next_to_wildcard = re.search(r"[*#]\{gender|gender\}[*#]", template)
    regex_by_label = {
        "age": age_regex,
        "age_min": _PATH_NUMBER_REGEX,
        "age_max": _PATH_NUMBER_REGEX,
        "birth": _PATH_DATE_REGEX,
        "taken": _PATH_DATE_REGEX,
        "gender": r"(?<![^\W_])[^\W_]+(?![^\W_])" if is_gender_next_to_wildcard else r"[^\W_]+",
    }
    lazy_modifier = "?" if is_lazy else ""

    def translate_token(token: str) -> str:
        if token.startswith("{") and token.endswith("}"):
            label_name = token[1:-1].strip().lower()
            return f"(?P<{label_name}>{regex_by_label.get(label_name, f'[^/]+{lazy_modifier}')})"
        return {"*": f"[^/]*{lazy_modifier}", "#": r"\d+"}.get(token) or re.escape(token)

    return "".join(map(translate_token, re.split(r"(\{[^{}]*\}|[*#])", template)))
