"""Records what each source was built with: its settings, corrections and salt."""

from collections import defaultdict
from collections.abc import Iterable

from ...schemas.dataset_files import Provenance, SourceProvenance, load_provenance
from ...schemas.params import Params
from ...schemas.workspace import Workspace
from ..cleaning.selection import SampleSelection
from ..hashing import hash_json
from ..overrides.corrections import Corrections

# Settings that have no effect on a sample's content.
IGNORED_SETTINGS = {
    "optional",
    "max_loss",
    "terms",
    "citation",
    "url",
    "sha256",
    "allow_hosts",
    "allow_paths",
    "pack_sha256",
}
# The sections of `params.yaml` that affect the samples of each modality.
SECTIONS_BY_MODALITY = {
    "faces": ("faces", "crop", "clean"),
    "clips": ("faces", "crop", "clean", "clips"),
    "summaries": ("split",),
}


def create_provenance(workspace: Workspace, params: Params, selection: SampleSelection) -> Provenance:
    """Return the provenance of each source in `selection`.

    A source's salt is derived from the files of its first build, so that the same inputs give the same bytes.
    """
    published_sources = load_provenance(workspace.dataset_directory).sources
    checksums_by_source: dict[str, set[str]] = defaultdict(set)
    for record in (*selection.records, *selection.rejects):
        checksums_by_source[record.source].add(record.sha256)
    provenance = Provenance()
    for source_name in sorted(checksums_by_source):
        checksums = sorted(checksums_by_source[source_name] - {""})
        previous = published_sources.get(source_name, SourceProvenance())
        correction_hashes = Corrections(workspace, source_name).hash_cells()
        provenance.sources[source_name] = SourceProvenance(
            settings=hash_settings(params, source_name, SECTIONS_BY_MODALITY),
            corrections=correction_hashes,
            unused_corrections=[key for key in previous.unused_corrections if key in correction_hashes],
            salt=previous.salt or (hash_json("salt", checksums)[:32] if checksums else ""),
        )
    return provenance


def hash_settings(params: Params, source_name: str, modalities: Iterable[str]) -> dict[str, str]:
    """Return a hash of each setting that affects the source's samples of `modalities`, by its key in `params.yaml`.

    The values are hashed because a source's `path` may contain a password.
    """
    sections = {name: getattr(params, name) for modality in modalities for name in SECTIONS_BY_MODALITY[modality]}
    sections[f"sources.{source_name}"] = params.sources[source_name]
    return {
        f"{section_name}.{key}": hash_json(value)[:16]
        for section_name, section in sections.items()
        for key, value in section.model_dump().items()
        if key not in IGNORED_SETTINGS
    }
