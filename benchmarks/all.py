"""Runs every benchmark that has a baseline, and then lists the ratios. Run it on an idle machine, after `dvc repro`.

python benchmarks/all.py     (includes `urls.py` if img2dataset is on the PATH)
"""

import shutil
import subprocess
import sys

from measure import REPOSITORY_ROOT

COMMANDS = (
    ("photos.py",),
    ("videos.py", "roster", "hd"),
    ("models.py",),
    ("summaries.py", "epoch"),
    ("aging.py", "clip"),
)


def run_script(script_name, *arguments):
    """Run the benchmark `script_name`, and print and yield each line of its output. Exit if it fails."""
    command = [sys.executable, "-u", REPOSITORY_ROOT / "benchmarks" / script_name, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            yield line
    if process.returncode:
        sys.exit(f"{script_name} failed with exit code {process.returncode}.")


def main():
    commands = list(COMMANDS)
    img2dataset_path = shutil.which("img2dataset")
    if img2dataset_path:
        commands.append(("urls.py", REPOSITORY_ROOT / "data/raw/FGNET.zip", img2dataset_path))
    ratio_lines = [line for command in commands for line in run_script(*command) if " ratio " in line]
    print("\nRatios to the baselines:\n", *ratio_lines, sep="", end="")


if __name__ == "__main__":
    main()
