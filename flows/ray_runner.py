"""Runs a build's tasks on a Ray cluster, whose nodes must all mount the workspace at the same path."""

import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from prefect_ray import RayTaskRunner
from prefect_ray.context import remote_options
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..datasets.fingerprint import hash_stage_code
from ..datasets.process_settings import TELEMETRY_OPT_OUT_VARIABLES
from ..schemas.errors import AgelineError
from ..schemas.workspace import Workspace

RAY_CONNECT_TIMEOUT_S = 10
FORWARDED_ENVIRONMENT_VARIABLES = (
    "AGELINE_FACE_MODELS",
    "AGELINE_FILE_LIMIT_S",
    "PREFECT_API_URL",
    "PREFECT_API_KEY",
    "no_proxy",
)


@contextmanager
def open_ray_runner(address: str, workspace: Workspace, gpu_fraction: float) -> Iterator[tuple[Any, int]]:
    """Yield a Prefect task runner for the Ray cluster at `address`, and the cluster's core count.

    Each task reserves one core and `gpu_fraction` of a GPU. Ray itself reruns the tasks of a lost node.
    """
    environment = {
        name: os.environ[name]
        for name in (*FORWARDED_ENVIRONMENT_VARIABLES, *TELEMETRY_OPT_OUT_VARIABLES)
        if name in os.environ
    }
    try:
        url_parts = urlsplit(f"//{address.removeprefix('ray://')}")
        if url_parts.port:  # Fail fast: `ray.init` retries an unreachable address for minutes.
            socket.create_connection((url_parts.hostname, url_parts.port), RAY_CONNECT_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, runtime_env={"env_vars": environment})
    except (OSError, ValueError) as error:
        remedy = "Start it, give this machine its authentication token, or unset the variable."
        raise AgelineError(f"No Ray cluster answers at AGELINE_RAY ({address}). {remedy}") from error
    try:
        _check_nodes(workspace)
        with remote_options(num_cpus=1, num_gpus=gpu_fraction):
            yield RayTaskRunner(), max(1, int(ray.cluster_resources().get("CPU", 1)))
    except RayError as error:
        raise AgelineError(f"The Ray cluster failed ({type(error).__name__}). Finished work is kept.") from error
    finally:
        ray.shutdown()


def _check_nodes(workspace: Workspace) -> None:
    """Raise AgelineError unless every node can reach Prefect, shares the cache directory and runs the same code.

    A node with different code would write wrong crops to the cache.
    """
    host_by_node_id = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    if urlsplit(os.environ["PREFECT_API_URL"]).hostname in ("127.0.0.1", "localhost"):
        non_loopback_hosts = {host for host in host_by_node_id.values() if not host.startswith("127.")}
        if non_loopback_hosts - {ray.util.get_node_ip_address()}:
            raise AgelineError(
                "Remote Ray nodes cannot reach a Prefect server on a loopback address. "
                "Set PREFECT_API_URL to a server that they can reach."
            )
    token_path = workspace.cache_directory / "probe"
    token_path.write_text(uuid.uuid4().hex)
    get_remote_state = ray.remote(num_cpus=0)(_get_node_state)
    state_futures = [
        get_remote_state.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, False)).remote(token_path)
        for node_id in host_by_node_id
    ]
    expected_token, expected_code_hash = _get_node_state(token_path)
    for host, (token, code_hash) in zip(host_by_node_id.values(), ray.get(state_futures), strict=True):
        if token != expected_token:
            raise AgelineError(
                f"The Ray node {host} cannot read {workspace.cache_directory}. Mount it there at the same path."
            )
        if code_hash != expected_code_hash:
            raise AgelineError(f"The Ray node {host} has a different version of Ageline or of its libraries.")


def _get_node_state(token_path: Path) -> tuple[str | None, str]:
    """Return the text at `token_path`, or None if this node lacks the file, and the node's build code hash."""
    return token_path.read_text() if token_path.is_file() else None, hash_stage_code("build")
