"""Times adding 100 photos to the repository's data set, against a full build of that data set.

python benchmarks/incremental.py FAIRFACE_DIRECTORY
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import REPOSITORY_ROOT, fetch_pack_directory, measure_command


def main(fairface_directory):
    os.environ["AGELINE_FACE_MODELS"] = str(fetch_pack_directory())
    fairface_directory = Path(fairface_directory).absolute()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        measure_command(root, "ageline", "init", ".")
        shutil.copy(REPOSITORY_ROOT / "params.yaml", root)
        (root / "data").mkdir()
        (root / "data/raw").symlink_to(REPOSITORY_ROOT / "data/raw")
        full_build_s, _ = measure_command(root, "dvc", "repro", "--quiet", "build")
        original_shards = {path: path.read_bytes() for path in root.glob("data/dataset/*/*.tar")}

        header, *rows = (fairface_directory / "fairface_label_val.csv").read_text().splitlines()
        (root / "new.csv").write_text("\n".join([header, *(f"{fairface_directory}/{row}" for row in rows[:100])]))
        add_s, _ = measure_command(root, "ageline", "add", "new", "new.csv")
        rebuild_s, _ = measure_command(root, "dvc", "repro", "--quiet", "build")
        changed_count = sum(not path.exists() or path.read_bytes() != data for path, data in original_shards.items())
    print(f"Full build: {full_build_s:.0f} s. `ageline add`: {add_s:.1f} s. Incremental build: {rebuild_s:.1f} s.")
    print(f"Adding and rebuilding take {(add_s + rebuild_s) / full_build_s:.2f} of the full build's time.")
    print(f"{changed_count} of the other sources' {len(original_shards)} shards changed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
