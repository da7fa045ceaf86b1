from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
TEST_MODELS_DIRECTORY = REPOSITORY_ROOT / ".test-models"
TEST_TOOLS_DIRECTORY = REPOSITORY_ROOT / ".test-tools"
REAL_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"

needs_real_data = pytest.mark.skipif(
    not (REAL_DATA_DIRECTORY / "FGNET.zip").is_file(), reason="../shared/data is absent"
)
