"""Starts the executor of a grid, and keeps the local executor's workers between the grids of one command."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rslossbench._utils.hashing import hash_json
from rslossbench.errors import UserError, format_error
from rslossbench.executors.local import LocalExecutor
from rslossbench.runs.request import GridRequest


@dataclass
class _Session:
    command_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    executors: dict[str, LocalExecutor] = field(default_factory=dict)


_current_session: ContextVar[_Session | None] = ContextVar("session", default=None)


@contextmanager
def reuse_workers() -> Iterator[None]:
    """Let the grids within the block share local workers, with their imports and scenes. They exit with the block."""
    session = _Session()
    token = _current_session.set(session)
    try:
        yield
    finally:
        _current_session.reset(token)
        for executor in session.executors.values():
            executor.close()


def get_command_id() -> str:
    """Return the id of the enclosing `reuse_workers` block, or else a new id."""
    return (_current_session.get() or _Session()).command_id


def create_executor(request: GridRequest) -> Any:
    """Return the executor of `request`, which is not started yet unless an earlier grid has used it."""
    [executor] = request.create_components("executor", device=request.command.device, out=request.output_directory)
    if (session := _current_session.get()) and isinstance(executor, LocalExecutor):
        options = request.get_component_options(request.get_components("executor")[0])
        return session.executors.setdefault(hash_json([request.command.device, options]), executor)
    return executor


@contextmanager
def start_executor(executor: Any) -> Iterator[Any]:
    """Enter the context of `executor`. A reused executor is exited only after an exception.

    Raises:
        UserError: If the executor cannot start.
    """
    with ExitStack() as stack:
        try:
            started_executor = stack.enter_context(executor)
        except OSError as error:
            raise UserError(f"The executor cannot start: {format_error(error)}") from error
        yield started_executor
        if (session := _current_session.get()) and executor in session.executors.values():
            stack.pop_all()
