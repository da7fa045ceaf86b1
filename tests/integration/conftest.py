import os
import shutil

import pytest

from ageline.flows.prefect_server import open_prefect_server
from support.builds import create_fgnet_workspace, run_build_command
from support.drawn import create_synthetic_workspace


@pytest.fixture(scope="session")
def prefect_api_url(tmp_path_factory):
    """The URL of one Prefect server that all builds share, like a user's own server."""
    original_environment = dict(os.environ)
    with open_prefect_server(tmp_path_factory.mktemp("prefect")) as wait_for_server:
        url = os.environ["PREFECT_API_URL"]
        os.environ.clear()
        os.environ.update(original_environment)
        wait_for_server()
        yield url


@pytest.fixture(scope="session")
def fgnet_build(tmp_path_factory, prefect_api_url):
    """The root of a workspace in FG-NET's layout, built with the real face detector. Tests must not modify it."""
    root = create_fgnet_workspace(tmp_path_factory.mktemp("built"))
    run_build_command(root, prefect_api_url, "--workers", 2)
    return root


@pytest.fixture
def fgnet_copy(fgnet_build, tmp_path):
    return shutil.copytree(fgnet_build, tmp_path / "mövéd here")


@pytest.fixture(scope="session")
def synthetic_build(tmp_path_factory, prefect_api_url):
    """The root of a built workspace with supplied landmarks and every modality. Tests must not modify it."""
    root = create_synthetic_workspace(tmp_path_factory.mktemp("drawn"))
    run_build_command(root, prefect_api_url, "--workers", 1)
    return root


@pytest.fixture
def synthetic_copy(synthetic_build, tmp_path):
    return shutil.copytree(synthetic_build, tmp_path / "drawn")
