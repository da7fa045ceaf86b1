"""Runs a private Prefect server for the duration of one build, unless `PREFECT_API_URL` is set.

Prefect's own temporary server blocks while it starts, starts again in each worker, and outlives a killed build.
"""

import errno
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx

from ..datasets.hardware import configure_garbage_collector
from ..datasets.process_settings import disable_telemetry
from ..schemas.errors import AgelineError

SERVER_START_TIMEOUT_S = 300
MIN_FREE_DISK_BYTES = 2**25  # With less free space, a server failure is reported as a full disk.
PREFECT_LOG_LEVELS = {
    "PREFECT_LOGGING_ROOT_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}


@contextmanager
def open_prefect_server(cache_directory: Path) -> Iterator[Callable[[], None]]:
    """Start the server, and yield a function that blocks until it is ready, so that other work can overlap start-up.

    Enter this context before importing Prefect.
    """
    disable_telemetry()
    os.environ.update(PREFECT_LOG_LEVELS | dict(os.environ))
    prefect_home = cache_directory / "prefect"
    if os.environ.get("PREFECT_API_URL"):
        os.environ.setdefault("PREFECT_HOME", str(prefect_home))
        yield _check_external_server
        return
    ready_marker = prefect_home / f"ready-{version('prefect')}"
    if not ready_marker.is_file():  # A database whose creation was interrupted would fail every later start.
        shutil.rmtree(prefect_home, ignore_errors=True)
    prefect_home.mkdir(parents=True, exist_ok=True)
    log_path = prefect_home / "server.log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log_path.open("wb") as log_file:
        api_url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        no_proxy = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1")))
        os.environ.update(PREFECT_HOME=str(prefect_home), PREFECT_API_URL=api_url, no_proxy=no_proxy, NO_PROXY=no_proxy)
        os.environ["PREFECT_LOGGING_TO_API_ENABLED"] = "false"  # The private server has no UI to show logs in.
        server_environment = {
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_UI_ENABLED": "false",
        }
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno())]
        process = subprocess.Popen(
            command,
            env=os.environ | server_environment,
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )

    def wait_for_server() -> None:
        # The socket is already listening, so one request blocks until the server is ready, without polling.
        httpx.get(f"{api_url}/health", timeout=SERVER_START_TIMEOUT_S).raise_for_status()
        ready_marker.touch()

    try:
        yield wait_for_server
    except httpx.HTTPError as error:
        if not str(error.request.url).startswith(api_url):
            raise
        ready_marker.unlink(missing_ok=True)
        if shutil.disk_usage(prefect_home).free < MIN_FREE_DISK_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise AgelineError(f"Prefect's server failed; see {log_path}. Finished work is kept.") from error
    finally:
        os.environ.pop("PREFECT_API_URL", None)
        if ready_marker.is_file():
            process.terminate()
        else:
            process.kill()
        try:
            process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()


def _check_external_server() -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
        if error:
            raise AgelineError(
                f"No Prefect server answers at PREFECT_API_URL ({error}). Start it, or unset the variable."
            )


def _run_prefect_server(socket_descriptor: int) -> None:
    """Serve Prefect's API on an inherited listening socket until the parent process exits."""

    def exit_with_parent_process() -> None:
        while os.read(0, 1):  # Standard input is a pipe that closes when the parent exits, even if it is killed.
            pass
        os._exit(0)

    threading.Thread(target=exit_with_parent_process, daemon=True).start()
    configure_garbage_collector()
    import asyncio

    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface
    from sqlalchemy.schema import CreateIndex, CreateTable

    async def serve_api() -> None:
        # Each Prefect version gets a new database, so the current tables are created directly, without migrations.
        database = provide_database_interface()
        async with (await database.engine()).begin() as connection:
            for table in database.Base.metadata.tables.values():
                await connection.execute(CreateTable(table, if_not_exists=True))
                for index in table.indexes:  # Some indexes are declared twice, which makes `create_all` fail.
                    await connection.execute(CreateIndex(index, if_not_exists=True))
        config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
        await uvicorn.Server(config).serve(sockets=[socket.socket(fileno=socket_descriptor)])

    asyncio.run(serve_api())


if __name__ == "__main__":
    _run_prefect_server(int(sys.argv[1]))
