"""PyTorch utilities: bfloat16 support, thread control, and conversion between modules and weight arrays."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch

from ..datasets.hardware import Device, get_thread_count
from .model_io import WeightArrays


@cache
def has_fast_bfloat16(device: str) -> bool:
    """Return whether `device` has native bfloat16 instructions."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def use_single_torch_thread() -> Iterator[None]:
    """Disable PyTorch's intra-op parallelism within the block."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


def map_in_threads[T, R](run_job: Callable[[T], R], jobs: Sequence[T], device: Device) -> list[R]:
    """Return the result of `run_job` for each of `jobs`, computed in a thread pool.

    On the CPU, small PyTorch jobs finish sooner concurrently, with one thread each, than sequentially on all cores.
    """
    pool = ThreadPoolExecutor(get_thread_count(device))
    try:
        with use_single_torch_thread():
            return list(pool.map(run_job, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def export_weights(network: torch.nn.Module) -> WeightArrays:
    """Return the state dict of `network` as NumPy arrays."""
    return {name: weight.cpu().contiguous().numpy() for name, weight in network.state_dict().items()}


def load_weights[M: torch.nn.Module](network: M, weights: WeightArrays) -> M:
    """Load `weights` into `network`, and return it in evaluation mode."""
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return network.eval()
