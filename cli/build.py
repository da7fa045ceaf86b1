"""`ageline build`: runs the build pipeline and writes the data set cards."""

from ..flows import build as flow
from ..reports.dataset_card import write_dataset_cards
from ..schemas.params import open_workspace


def run_build(workers: int | None, retry: bool) -> None:
    workspace, params = open_workspace()
    flow.run_build_pipeline(workspace, params, workers, retry)
    write_dataset_cards(workspace, params)
