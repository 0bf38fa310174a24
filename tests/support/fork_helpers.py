"""Starts commands from a fork server that has imported torch, which saves several seconds per process."""

import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager

from rslossbench.cli.main import main

_PRELOADED_MODULES = ["fork_helpers", "toy_plugin", "rslossbench.methods.network", "torch._dynamo"]


@contextmanager
def fork_cli_process(arguments, log_path):
    """Yield a `multiprocessing.Process` that executes a command itself, without a worker, and logs to `log_path`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    log_path.write_text("")
    process = context.Process(target=_run_command, args=(arguments, dict(os.environ), log_path))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _run_command(arguments, environment, log_path):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr = log_path.open("a", buffering=1)
    main(arguments)
