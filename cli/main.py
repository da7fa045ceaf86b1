"""The entry point of the `ageline` command: process setup, dispatch and error reporting."""

import errno
import importlib
import io
import logging
import os
import sys

from ..datasets.hardware import configure_garbage_collector
from ..datasets.hub_timeout import limit_hub_timeouts
from ..datasets.process_settings import configure_process
from ..schemas.errors import AgelineError
from .arguments import create_parser
from .console import EscapingFormatter, escape_control_characters


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`), and return its exit status."""
    options = vars(create_parser().parse_args(arguments))
    module_name, function_name = options.pop("handler").split(".")
    configure_garbage_collector()
    configure_process()
    limit_hub_timeouts()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escape characters that the terminal cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("ageline")
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.handlers[0].setFormatter(EscapingFormatter())
    log.setLevel(logging.INFO)
    try:
        # Only the chosen command's module is imported, so that `--help` and `scan` start quickly.
        handler = getattr(importlib.import_module(f".{module_name}", __package__), function_name)
        return handler(**options) or 0
    except BrokenPipeError:  # The reading process, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AgelineError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = "The disk is full. Free disk space and rerun the command; finished work is kept."
        print(f"Error: {escape_control_characters(message)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept.", file=sys.stderr)
        return 130
