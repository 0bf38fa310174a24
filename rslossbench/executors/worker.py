"""A worker process that executes calls one at a time, and whose crash raises an exception in its parent."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from rslossbench._utils.allocator import allow_allocator_tuning
from rslossbench.errors import UserError, format_error

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_POLL_INTERVAL_SECONDS = 0.2
_INTERRUPT_TIMEOUT_SECONDS = 5
_SHUTDOWN_REQUEST = b""
_SAFE_PATH_MARKER = "rslossbench"  # distinguishes this module's PYTHONSAFEPATH from the user's

_start_lock = threading.Lock()
_requests: SimpleQueue[bytes] = SimpleQueue()

worker_exit_stack = ExitStack()
"""In a worker process, the contexts to exit at shutdown."""


class WorkerCrashError(UserError):
    """The worker process exited during a call."""


class Worker:
    """A child process that starts at the first call, and again at the first call after a crash.

    The process exits when its parent does, even after `kill -9`. A process pool would not do: it reports neither the
    exit code of a crashed process nor messages from a running call.

    Args:
        environment: Environment variables to add for the process.
        is_interruptible: Whether SIGTERM raises `KeyboardInterrupt` in a call. Otherwise it is ignored, as SIGINT is.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, is_interruptible: bool = False) -> None:
        self._environment, self._is_interruptible = environment, is_interruptible
        self._process: Any = None
        self._lock = threading.Lock()
        self._is_busy = self._is_killed = False
        self._called_keys: set[Hashable] = set()

    @property
    def pid(self) -> int | None:
        """The id of the process, or None if it is not running."""
        return self._process.pid if self._process is not None and self._process.is_alive() else None

    def call(self, function: Callable[..., Any], on_message: Callable[[Any], None] | None = None) -> Any:
        """Call `function` in the worker process, and return its result or raise its exception.

        Args:
            function: A callable that cloudpickle can serialize.
            on_message: If given, `function` receives one argument: a thread-safe function that sends a value to
                `on_message`, which runs in the calling thread.

        Raises:
            WorkerCrashError: If the process exits before `function` returns.
        """
        request = _serialize((function, on_message is not None))
        with self._lock:
            if self._is_killed:
                raise UserError("The command was stopped.")
            if self.pid is None:
                self._start()
            self._is_busy = True
        with suppress(OSError):  # `_receive` reports the crash
            self._connection.send_bytes(request)
        reply_type, value = self._receive()
        while on_message and reply_type == "message":
            on_message(value)
            reply_type, value = self._receive()
        self._is_busy = False
        if reply_type == "error":
            raise value
        return value

    def call_once(self, key: Hashable, function: Callable[[], None]) -> None:
        """Call `function`, unless the current process has executed a call with the same `key`."""
        if key not in self._called_keys:
            self.call(function)
            self._called_keys.add(key)

    def send_value(self, value: object) -> None:
        """Pass `value` to `receive_value` in the running call. Only the call's `on_message` may do this."""
        request = _serialize(value)
        with suppress(OSError):  # `_receive` reports the crash
            self._connection.send_bytes(request)

    def _start(self) -> None:
        # Unlike multiprocessing's spawn, loky does not import __main__, so the user's script needs no guard.
        from loky.backend import get_context

        context = get_context("loky")
        self._connection, child_connection = context.Pipe()
        process = context.Process(target=_serve, args=(child_connection, self._is_interruptible), env=self._environment)
        with _start_lock, child_connection:
            # loky runs `python -m`, which would import a file such as ./random.py instead of the standard module.
            os.environ.setdefault("PYTHONSAFEPATH", _SAFE_PATH_MARKER)
            try:
                process.start()
            finally:
                _restore_safe_path()
        self._process, self._called_keys = process, set()

    def _receive(self) -> tuple[str, Any]:
        with suppress(EOFError, OSError):
            # End of file does not arrive while a forked child of the worker holds the connection open.
            while self._process.is_alive() and not self._connection.poll(_POLL_INTERVAL_SECONDS):
                pass
            if self._connection.poll():
                reply: tuple[str, Any] = self._connection.recv()
                return reply
        while self._process.exitcode is None:  # join() can return early if another thread reaps the process
            self._process.join(_POLL_INTERVAL_SECONDS)
        return "error", WorkerCrashError(_format_exit_code(self._process.exitcode))

    def shutdown(self) -> None:
        """Interrupt a running call, and wait for the process to run its cleanup code and exit."""
        if self._process is None:
            return
        try:
            if self._is_busy:
                self._process.terminate()
            with suppress(OSError):
                self._connection.send_bytes(_SHUTDOWN_REQUEST)
            self._process.join(_INTERRUPT_TIMEOUT_SECONDS if self._is_busy else None)
        finally:
            self.kill()

    def kill(self) -> None:
        """Kill the process and its descendants, and reject further calls. Any thread may call this."""
        self._is_killed = True
        self.reset()

    def reset(self) -> None:
        """Kill the process and its descendants. The next call starts another."""
        with self._lock:
            if self.pid is not None:
                from loky.backend.utils import kill_process_tree

                kill_process_tree(self._process)


def receive_value() -> Any:
    """In a worker process, wait for the value of the parent's next `Worker.send_value`."""
    return pickle.loads(_requests.get())


def _serialize(value: object) -> bytes:
    """Pickle `value` with cloudpickle, which supports closures and the functions of `__main__`."""
    from loky.backend.reduction import dumps

    return bytes(dumps(value))


def _format_exit_code(exit_code: int) -> str:
    """Describe an exit status, or a negated signal number."""
    if exit_code >= 0:
        return f"The worker process exited unexpectedly with status {exit_code}."
    message = f"The worker process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    if -exit_code == getattr(signal, "SIGKILL", None):  # not defined on Windows
        message += ", which usually means that the machine ran out of memory"
    return f"{message}."


def _restore_safe_path() -> None:
    if os.environ.get("PYTHONSAFEPATH") == _SAFE_PATH_MARKER:
        del os.environ["PYTHONSAFEPATH"]


def _initialize_worker(is_interruptible: bool) -> None:
    """Configure the process-wide state of a new worker."""
    allow_allocator_tuning()
    # Ctrl-C and Slurm signal the entire process group, and the parent decides what happens.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler if is_interruptible else signal.SIG_IGN)
    _restore_safe_path()
    # A process that Dask or a plugin spawns from here would inherit the start method "loky", and fail to look it up.
    multiprocessing.set_start_method(None, force=True)
    with suppress(OSError):  # multiprocessing closes sys.stdin, which breakpoint() in a plugin needs
        sys.stdin = os.fdopen(0, closefd=False)
    if sys.stderr:
        faulthandler.enable()
        os.dup2(2, 1)  # standard output is reserved for the parent's results
        sys.stdout = sys.stderr


def _serve(connection: "Connection", is_interruptible: bool) -> None:
    """Execute the parent's requests. This is the main function of the worker process."""
    send_lock = threading.Lock()

    def receive_requests() -> None:
        with suppress(EOFError, OSError):
            while True:
                _requests.put(connection.recv_bytes())
        os._exit(1)  # the parent has exited

    def send(reply_type: str, value: Any) -> None:
        reply = _serialize((reply_type, value))
        with send_lock, suppress(OSError):  # `receive_requests` handles a closed connection
            connection.send_bytes(reply)

    with suppress(KeyboardInterrupt), worker_exit_stack:
        _initialize_worker(is_interruptible)
        threading.Thread(target=receive_requests, daemon=True).start()
        for request in iter(_requests.get, _SHUTDOWN_REQUEST):
            try:
                function, sends_messages = pickle.loads(request)
                send("result", function(partial(send, "message")) if sends_messages else function())
            except BaseException as error:
                send("error", _make_picklable(error))


def _make_picklable(error: BaseException) -> BaseException:
    """Return an equivalent of `error` that survives pickling, with the traceback as a note."""
    formatted_traceback = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(format_error(error))
    error.add_note(f"In the worker process:\n{formatted_traceback}")
    return error
