import io
import tarfile
import zipfile

from ageline.datasets.sources.collect import collect_inputs
from ageline.datasets.storage.location import open_source_files
from ageline.schemas.sources import Source


def write_files(path, files):
    """Write `files` as a directory, a zip or a tar, depending on the suffix of `path`, and return `path`."""
    files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    elif path.suffix in (".tar", ".gz"):
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, data in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    else:
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    return path


def collect_test_source(workspace, kind, path, name="mine", **settings):
    return collect_inputs(
        name, Source(kind=kind, path=str(path), **settings), open_source_files(str(path), workspace), workspace
    )


def read_directory_files(directory):
    return {
        file.relative_to(directory).as_posix(): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }
