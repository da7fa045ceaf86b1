import os
import sys
from pathlib import Path

import pytest

from ageline.datasets.faces.backend import load_backend
from ageline.datasets.hub_timeout import limit_hub_timeouts
from ageline.datasets.process_settings import configure_process
from ageline.schemas.build_settings import FaceSettings
from ageline.schemas.workspace import Workspace
from support.paths import TEST_MODELS_DIRECTORY
from support.server import serve_mock_site

# No test may reach a real download address, so all of them lead to a closed port on this machine.
os.environ.update(AGELINE_MIRROR="http://127.0.0.1:9/", AGELINE_FACE_MODELS=str(TEST_MODELS_DIRECTORY))
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Tests compare with ONNX Runtime.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests run in parallel, one worker on each core, and a library's threads would wait for each other at every operation.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
os.environ.pop("PREFECT_API_URL", None)
configure_process()
limit_hub_timeouts()


def pytest_addoption(parser):
    parser.addoption("--record-golden", action="store_true", help="record the outputs of incremented cache versions")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers finish together."""
    items.sort(key=lambda item: (item.path.name != "test_demo.py", item.path.parent.name != "integration"))


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "params.yaml").write_text("sources: {}\n")
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def backend(tmp_path_factory):
    return load_backend(FaceSettings(), tmp_path_factory.mktemp("cache"), "cpu")


@pytest.fixture
def server(monkeypatch):
    """A loopback server that all downloads go to."""
    with serve_mock_site() as site:
        monkeypatch.setenv("AGELINE_MIRROR", site.url)
        yield site
