"""Times the download of a URL list over loopback, against img2dataset 1.47 without resizing.

    python benchmarks/urls.py PHOTOS_ARCHIVE PATH/TO/img2dataset [COUNT]

img2dataset needs a separate virtual environment. Each timing covers a whole process, from reading the list to writing
the last file. img2dataset does not decode the photos, and the ratio uses the fastest of several thread counts.
"""

import asyncio
import math
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from aiohttp import web

from ageline.datasets.hardware import count_usable_cores
from ageline.datasets.storage.archive import iter_archive_members

DOWNLOAD_SCRIPT = """
from pathlib import Path
from ageline.datasets.acquisition.url_photos import download_url_photos
from ageline.datasets.sources.collect import collect_inputs
from ageline.datasets.storage.location import open_source_files
from ageline.schemas.sources import DownloadSettings, Source
from ageline.schemas.workspace import Workspace
source = Source(kind="urls", path="../list.txt", allow_hosts=["127.0.0.1"])
workspace = Workspace(Path.cwd())
listing = collect_inputs("list", source, open_source_files(source.path, workspace), workspace)
download_url_photos("list", source, listing, DownloadSettings(), workspace)
assert not listing.rejects
"""


def serve_photos(server_socket, photos):
    async def get_photo(request):
        return web.Response(body=photos[int(request.match_info["index"]) % len(photos)], content_type="image/jpeg")

    app = web.Application()
    app.router.add_get(r"/{index:\d+}.jpg", get_photo)
    web.run_app(app, sock=server_socket, print=None, access_log=None, backlog=1024, loop=asyncio.new_event_loop())


def measure_download(command, output_directory, min_bytes):
    """Run `command` in `output_directory`, assert that it writes at least `min_bytes`, and return the seconds taken."""
    output_directory.mkdir()
    environment = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}
    start_s = time.perf_counter()
    subprocess.run(command, cwd=output_directory, check=True, capture_output=True, env=environment)
    elapsed_s = time.perf_counter() - start_s
    assert sum(path.stat().st_size for path in output_directory.rglob("*")) >= min_bytes
    return elapsed_s


def main(archive_path, img2dataset_path, url_count=20_000):
    url_count = int(url_count)
    photos = [
        content.read()
        for name, _, content in islice(iter_archive_members(Path(archive_path)), 500)
        if name.lower().endswith(".jpg")
    ]
    total_bytes = sum(len(photos[index % len(photos)]) for index in range(url_count))
    server_socket = socket.create_server(("127.0.0.1", 0))
    multiprocessing.get_context("fork").Process(target=serve_photos, args=(server_socket, photos), daemon=True).start()
    base_url = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        (root / "list.txt").write_text("".join(f"{base_url}/{index}.jpg\n" for index in range(url_count)))
        ageline_s = measure_download([sys.executable, "-P", "-c", DOWNLOAD_SCRIPT], root / "ageline", total_bytes)
        baseline_command = [
            img2dataset_path,
            "../list.txt",
            "--output_format=webdataset",
            "--resize_mode=no",
            "--disable_all_reencoding",
            "--extract_exif=False",
            f"--processes_count={count_usable_cores()}",
            f"--number_sample_per_shard={math.ceil(url_count / count_usable_cores())}",
        ]
        baseline_durations_s = {
            thread_count: measure_download(
                [*baseline_command, f"--thread_count={thread_count}"], root / f"img2dataset-{thread_count}", total_bytes
            )
            for thread_count in (4, 16, 64)
        }
    print(f"Ageline, {url_count:,} photos of {total_bytes / url_count / 1e3:.0f} kB: {ageline_s:.1f} s")
    for thread_count, elapsed_s in baseline_durations_s.items():
        print(f"img2dataset, {thread_count} threads per process: {elapsed_s:.1f} s")
    speed_ratio = min(baseline_durations_s.values()) / ageline_s
    print(f"URL list, against the fastest img2dataset run: speed ratio {speed_ratio:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
