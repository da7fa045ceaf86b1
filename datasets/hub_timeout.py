"""Keeps the Hugging Face client's timeouts within the range that its HTTP library accepts."""

import os

# httpcore2 2.19 passes a connection's timeout to `epoll`, which raises OverflowError above 2**31 - 1 milliseconds.
MAX_HUB_TIMEOUT_S = 2_000_000
HUB_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


def limit_hub_timeouts() -> None:
    """Lower each of HUB_TIMEOUT_VARIABLES to MAX_HUB_TIMEOUT_S. Call this before importing `huggingface_hub`."""
    for name in HUB_TIMEOUT_VARIABLES:
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value) > MAX_HUB_TIMEOUT_S:
            os.environ[name] = str(MAX_HUB_TIMEOUT_S)
