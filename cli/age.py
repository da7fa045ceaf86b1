"""`ageline age`: makes the faces in a photo or video older or younger."""

from pathlib import Path

from ..datasets.file_io import write_atomically
from ..datasets.file_types import is_video
from ..datasets.hardware import select_device
from ..datasets.video import encoder
from ..schemas.errors import AgelineError
from ..schemas.workspace import Workspace
from ..training.aging import export
from ..training.aging.predict import AgingPipeline
from .console import print_lines
from .output_files import check_outputs, translate_media_errors

MAX_PRINTED_AGES = 10


def run_age(
    input_path: Path,
    output_path: Path,
    target_age: float,
    current_age: float | None,
    gender: str | None,
    exact: bool,
    overwrite: bool,
) -> None:
    workspace = Workspace.find()
    check_outputs(input_path, [output_path], overwrite)
    media_type = "video" if is_video(input_path) else "photo"
    format_by_suffix = encoder.CONTAINER_FORMATS if media_type == "video" else export.PHOTO_OUTPUT_FORMATS
    if output_path.suffix.lower() not in format_by_suffix:
        raise AgelineError(
            f"{input_path} is treated as a {media_type}, so --output must end in one of "
            f"{', '.join(format_by_suffix)}, but is {output_path}."
        )
    if gender and not exact:
        raise AgelineError("--gender requires --exact, the only mode that selects neighbors.")
    device = select_device(is_small_job=media_type == "photo" and not exact)
    pipeline = AgingPipeline(workspace, target_age, current_age, gender, exact, device)
    process_media = pipeline.process_video if media_type == "video" else pipeline.process_photo
    with translate_media_errors(input_path, output_path), write_atomically(output_path) as temporary_path:
        ages = process_media(input_path, temporary_path, format_by_suffix[output_path.suffix.lower()])
    people_text = "1 person" if len(ages) == 1 else f"{len(ages)} people"
    if current_age is None:
        ages_text = ", ".join("unknown" if age is None else f"{age:g}" for age in ages[:MAX_PRINTED_AGES])
        if len(ages) > MAX_PRINTED_AGES:
            ages_text += ", ..."
        ages_text += " (estimated; --from sets it)"
    else:
        ages_text = f"{current_age:g}"
    print_lines(f"Aged {people_text} from {ages_text} to {target_age:g}. Wrote {output_path}, marked as synthetic.")
