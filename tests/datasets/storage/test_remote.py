"""Tests of `s3://` sources, against a MinIO server that the tests start. `make test-full` installs it."""

import os
import socket
import subprocess
import time

import httpx
import pytest
import s3fs

from ageline.cli.main import main
from ageline.datasets.hashing import hash_bytes
from ageline.datasets.overrides.denylist import Denylist
from ageline.datasets.scan import scan_workspace
from ageline.schemas.errors import AgelineError
from ageline.schemas.params import load_params
from support.files import collect_test_source, read_directory_files, write_files
from support.paths import TEST_TOOLS_DIRECTORY

pytestmark = pytest.mark.slow
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
SOURCE_FILES = {
    "t.csv": b"file,age\nin\\A.jpg,3\nin/\xc3\xa9 b.jpg,4\ngone.jpg,5\n",
    "in/a.jpg": b"one",
    "in/é b.jpg": b"two",
}


@pytest.fixture(scope="module")
def endpoint_url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        host_and_port = f"127.0.0.1:{free_socket.getsockname()[1]}"
    minio_directory = tmp_path_factory.mktemp("minio")
    env = os.environ | dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), CREDENTIALS.values(), strict=True))
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(minio_directory)}
    command = [
        TEST_TOOLS_DIRECTORY / "s3/bin/minio",
        "server",
        "--quiet",
        "--address",
        host_and_port,
        minio_directory / "data",
    ]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as minio_process:
        try:
            client = httpx.Client(transport=httpx.HTTPTransport(retries=8))
            while client.get(f"http://{host_and_port}/minio/health/cluster").status_code != 200:
                assert minio_process.poll() is None
                time.sleep(0.1)
            yield f"http://{host_and_port}"
        finally:
            minio_process.terminate()


@pytest.fixture
def bucket(endpoint_url, monkeypatch, tmp_path):
    for name, value in (CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint_url, "AWS_MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    filesystem = s3fs.S3FileSystem()
    bucket_name = hash_bytes(bytes(tmp_path))[:12]
    filesystem.mkdir(bucket_name)
    filesystem.pipe({f"{bucket_name}/set/{path}": data for path, data in SOURCE_FILES.items()})
    filesystem.pipe(f"{bucket_name}/set.zip", write_files(tmp_path / "set.zip", SOURCE_FILES).read_bytes())
    (tmp_path / "set.zip").unlink()
    return filesystem, f"s3://{bucket_name}"


@pytest.mark.parametrize("source_path", ["set", "set/", "set/t.csv", "set.zip"])
def test_bucket_supports_add_scan_and_forget(workspace, bucket, monkeypatch, source_path):
    filesystem, bucket_url = bucket
    monkeypatch.chdir(workspace.root)
    assert main(["add", "mine", f"{bucket_url}/{source_path}"]) == 0
    listing = collect_test_source(workspace, "table", f"{bucket_url}/{source_path}")
    assert [record.blob.read() for record in listing.photos] == [b"one", b"two"]
    assert listing.rejects[0].reason == "missing_file"

    def scan_and_read_state():
        scan_workspace(workspace, load_params(workspace.params_path))
        mirror_mtimes = {path: path.stat().st_mtime_ns for path in workspace.cache_directory.glob("remote/*/*")}
        return workspace.source_lock_path.read_text(), mirror_mtimes

    initial_state = scan_and_read_state()
    assert scan_and_read_state() == initial_state
    changed_files = SOURCE_FILES | {"in/a.jpg": b"secret face"}
    filesystem.pipe(f"{bucket_url}/set/in/a.jpg", changed_files["in/a.jpg"])
    filesystem.pipe(f"{bucket_url}/set.zip", write_files(workspace.root / "new.zip", changed_files).read_bytes())
    assert scan_and_read_state()[0] != initial_state[0]

    assert main(["forget", "in/A.jpg"]) == 0
    assert Denylist(workspace).has_file(hash_bytes(b"secret face"))
    scan_and_read_state()
    listing = collect_test_source(workspace, "table", f"{bucket_url}/{source_path}")
    assert [record.blob.read() for record in listing.photos] == [b"two"]
    assert not any(b"secret face" in data for data in read_directory_files(workspace.cache_directory).values())


def test_bucket_access_error_differs_from_absent_source(workspace, bucket, monkeypatch):
    workspace.params_path.write_text(f"sources:\n  a: {{kind: table, path: '{bucket[1]}/other', optional: true}}\n")
    scan_workspace(workspace, load_params(workspace.params_path))
    assert '"a": "absent"' in workspace.source_lock_path.read_text()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(AgelineError, match=r"Cannot read s3://.*AWS_"):
        scan_workspace(workspace, load_params(workspace.params_path))
