import numpy as np
import pytest

from ageline.schemas.errors import AgelineError
from ageline.schemas.record import RetrievalRole
from support.annotated import encode_mat
from support.files import collect_test_source, write_files

PHOTO_FILES = dict.fromkeys(("54_Bill_Pullman_0006.jpg", "60_Bill_Pullman_0001.jpg", "20_Emma_Watson_0002.jpg"), "")


def collect_roles(workspace, kind, files):
    listing = collect_test_source(workspace, kind, write_files(workspace.root / "f", files))
    return {record.origin: record.role for record in listing.photos}


def test_years_are_not_guessed_without_metadata(workspace):
    assert collect_roles(workspace, "cacd", PHOTO_FILES) == dict.fromkeys(PHOTO_FILES)


def test_metadata_provides_years_and_ranks(workspace):
    columns = {
        "name": np.array([[name] for name in PHOTO_FILES], object),
        "year": [[2007], [2013], [2010]],
        "rank": [[4], [4], [1]],
    }
    roles = collect_roles(
        workspace, "cacd", PHOTO_FILES | {"celebrity2000_meta.mat": encode_mat(celebrityImageData=columns)}
    )
    assert roles["20_Emma_Watson_0002.jpg"] == RetrievalRole(year=2010, rank=1)
    with pytest.raises(AgelineError, match="corrupt"):
        collect_roles(workspace, "cacd", PHOTO_FILES | {"celebrity2000_meta.mat": "cut"})


def test_pair_index_determines_fold_and_label(workspace):
    files = {
        f"{pair_index:04d}_{photo_index}.jpg": "" for pair_index in (199, 200, 400, 3999) for photo_index in (0, 1)
    }
    roles = collect_roles(workspace, "cacd_vs", files)
    assert [(role.fold, role.same) for role in roles.values()][::2] == [(0, True), (0, False), (1, True), (9, False)]
    assert roles["0199_0.jpg"].listed == [(1, 1), (0, 1), *[(0, 0)] * 7, (1, 0)]
