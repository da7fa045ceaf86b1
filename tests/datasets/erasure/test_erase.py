import pytest

from ageline.datasets.erasure.erase import REDACTED_INPUT_DESCRIPTION, _create_redacted_rejects
from ageline.datasets.publishing.lineage import InputEntry
from ageline.schemas.reasons import Reason

# Each is a prefix of the next. There are several, since a set's iteration order could by chance hide a fault.
NESTED_ORIGINS = [f"a.jpg{'_face.jpg' * count}" for count in range(8)]


@pytest.mark.parametrize("origin", NESTED_ORIGINS)
def test_lookalike_detail_keeps_no_part_of_erased_name(origin):
    erased_entries = {InputEntry("mine", erased_origin) for erased_origin in NESTED_ORIGINS}
    lookalike = InputEntry("mine", "b.jpg", reason=Reason.LOOKALIKE, detail=f"cosine to mine: {origin} exceeds 0.67")
    (reject,) = _create_redacted_rejects([lookalike], erased_entries)
    assert reject.detail == f"cosine to {REDACTED_INPUT_DESCRIPTION} exceeds 0.67"
