"""Measures how well grouping keeps each person's photos in one split when there are no person labels.

python benchmarks/people.py     (after `dvc repro`)

The repository's photos are grouped by their embeddings alone, without FG-NET's person labels. Each result is the mean
of `DRAW_COUNT` random assignments of those groups to the default splits.
"""

import numpy as np
import pandas as pd
from measure import REPOSITORY_ROOT
from similarity_search import load_cached_faces

from ageline.datasets.cleaning.similarity_search import find_similar_pairs
from ageline.datasets.cleaning.splits import MIN_LINK_COSINE, assign_split, group_faces
from ageline.schemas.params import load_params
from ageline.schemas.workspace import Workspace

DRAW_COUNT = 50


def main():
    workspace = Workspace(REPOSITORY_ROOT)
    settings = load_params(workspace.params_path).split
    photos = pd.read_parquet(workspace.dataset_directory / "manifest.parquet").query("modality == 'faces'")
    embedding_by_landmarks = {tuple(face.measurements.landmarks_xy): face.embedding for face in load_cached_faces()}
    embeddings = np.array([embedding_by_landmarks[tuple(landmarks)] for landmarks in photos.landmarks_xy])
    groups = group_faces(embeddings, [], {}, find_similar_pairs(embeddings, MIN_LINK_COSINE), {})
    fgnet = photos.assign(group=[groups[row] for row in range(len(photos))]).query("source == 'fgnet'")
    spanning_counts = []
    leak_flags = []
    for draw in range(DRAW_COUNT):
        splits = fgnet.group.map(lambda group, draw=draw: assign_split(f"{draw} {group}", settings)[0])
        spanning_counts.append((splits.groupby(fgnet.person).nunique() > 1).sum())
        leak_flags += fgnet.person[splits == "test"].isin(fgnet.person[splits == "train"]).tolist()
    print(f"{np.mean(spanning_counts):.1f} of FG-NET's {fgnet.person.nunique()} people are in more than one split")
    print(f"{np.mean(leak_flags):.0%} of its test photos show a person who is also in the training split")


if __name__ == "__main__":
    main()
