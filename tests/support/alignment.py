"""Aligns inputs in this process, as a build's worker does."""

from ageline.datasets.faces.aligner import PhotoAligner, compute_alignment_job_id


def align_inputs(workspace, params, inputs):
    aligner = PhotoAligner(params.faces, params.crop, workspace.cache_directory, "cpu")
    cache = aligner.open_cache()
    jobs = {compute_alignment_job_id(item.blob, item.hint): (item.blob, item.hint) for item in inputs}
    aligner.align_batch([(job_id, *photo) for job_id, photo in jobs.items()], cache.directory)
    cache.refresh()
    return [(item, cache.outcomes[compute_alignment_job_id(item.blob, item.hint)]) for item in inputs]
