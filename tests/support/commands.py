import json
import os
import re
import shutil
import subprocess

import pytest


def run_command(directory, *command, expect_failure=False, **variables):
    """Run `command`, and return its stdout and stderr. Assert the expected exit status, and no traceback.

    `variables` override the environment; None unsets a variable.
    """
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    process = subprocess.run(
        list(map(str, command)),
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert bool(process.returncode) == expect_failure, process.stdout
    assert "Traceback" not in process.stdout, process.stdout
    return process.stdout


def skip_without_namespaces(*flags):
    is_supported = (
        shutil.which("unshare") and not subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode
    )
    return pytest.mark.skipif(not is_supported, reason="needs Linux's user namespaces")


def parse_executed_stages(output):
    return re.findall(r"Running stage '(.+)'", output)


def read_method_scores(root, name):
    return json.loads((root / f"metrics/detail/{name}/scores.json").read_text())


def commit_all_files(directory):
    run_command(directory, "git", "add", "--all")
    run_command(
        directory,
        "git",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "--quiet",
        "-m",
        "Test",
    )
