"""Renders the model card of a method, `models/<method>.md`."""

from collections.abc import Iterator

from ..schemas.config import format_yaml
from . import markdown
from .dataset_info import SourceAttribution
from .method_results import MethodReport

MODEL_CARD_TERMS = (
    "The terms of the training data and of the pretrained backbone apply to the model. "
    "insightface's networks are for non-commercial research only."
)


def render_model_card(method: MethodReport, attributions: dict[str, SourceAttribution]) -> str:
    return "\n\n".join(_iter_model_card_blocks(method, attributions)) + "\n"


def _iter_model_card_blocks(method: MethodReport, attributions: dict[str, SourceAttribution]) -> Iterator[str]:
    card = method.card
    yield f"# {method.name}: {card.task}"
    yield f"Based on {card.citation}. Trained by Ageline." if card.citation else "Trained by Ageline."
    missing_reason = method.model_metadata.get("missing")
    if missing_reason:
        yield f"There is no model. {markdown.escape_markdown(missing_reason)}"
        return
    for test_set in method.test_sets:
        yield f"## Scores on {markdown.escape_markdown(test_set.title)}"
        yield (
            f"{test_set.protocol}; {test_set.sample_count:,} scored{test_set.rejects_text}. "
            "Intervals are 95% confidence intervals from a bootstrap over groups."
        )
        for table in (test_set.score_table, test_set.group_table):
            if table:
                yield markdown.format_markdown_table(table)
    if not method.test_sets:
        yield "**The model has not been evaluated**, so its errors are unknown."
    if card.published:
        yield "## Published results"
        yield markdown.format_markdown_table([("Data", "Protocol", "Result"), *card.published])
    limitations = (*card.limits, "The model is not validated for a group that is missing above or has few samples.")
    yield "## Limitations"
    yield "\n".join(f"- {limitation}" for limitation in limitations)
    yield "## The data set and its terms"
    yield MODEL_CARD_TERMS
    yield markdown.format_markdown_table(
        [("Source", "Terms"), *((name, attribution.terms) for name, attribution in attributions.items())]
    )
    settings = {key: method.model_metadata[key] for key in ("crop", "settings") if key in method.model_metadata}
    if settings:
        yield "## Settings"
        yield "\n".join(f"    {line}" for line in format_yaml(settings).splitlines())
