"""Copies a user's object, with its code and the variables that it uses, for each run and for worker processes."""

import copy
import io
import pickle
import sys
from contextlib import ExitStack
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any, Self

import cloudpickle  # type: ignore[import-untyped]

from rslossbench.errors import UserError, format_error
from rslossbench.registry.module_loading import is_user_code


class Snapshot:
    """An object whose state is recorded at the first copy. `description` names it in error messages."""

    def __init__(self, value: Any, description: str) -> None:
        self.value, self._description = value, description

    @cached_property
    def _payload(self) -> bytes | str:
        """The pickle, or the reason why there is none."""
        file = io.BytesIO()
        try:
            with ExitStack() as registrations:
                _ByValuePickler(file, registrations).dump(self.value)
        except Exception as error:
            return format_error(error)
        return file.getvalue()

    def create_copy(self) -> Any:
        """Return a copy that shares no state with the object, not even its closures, classes and global variables.

        Raises:
            UserError: If the object can neither be pickled nor copied.
        """
        try:
            return pickle.loads(self._payload) if isinstance(self._payload, bytes) else copy.deepcopy(self.value)
        except Exception as error:
            raise UserError(
                f"The {self._description} cannot be copied for each run ({format_error(error)}). "
                "Pass a class or a function that creates it."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._payload, str):
            raise UserError(
                f"The {self._description} cannot be sent to a worker process ({self._payload}). "
                "Name it as FILE.py:NAME, or run it in this process with --device cpu or cuda:N and no --jobs."
            )
        return self._from_payload, (self._payload, self._description)

    @classmethod
    def _from_payload(cls, payload: bytes, description: str) -> Self:
        snapshot = cls(pickle.loads(payload), description)
        snapshot._payload = payload
        return snapshot


class _ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Includes the code of the user's modules, which a worker may lack, or find edited since it was imported."""

    def __init__(self, file: io.BytesIO, registrations: ExitStack) -> None:
        super().__init__(file)
        self._registrations = registrations

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self._register_module(value.__name__)
        elif isinstance(value, type | FunctionType):
            self._register_module(value.__module__)
        reduction = super().reducer_override(value)
        if reduction is not NotImplemented and reduction[0].__name__.startswith("_make_skeleton_"):
            # With its tracking id, loading a class in this process would overwrite the methods of the original.
            create_class, (*arguments, _, extra), *state = reduction
            return create_class, (*arguments, None, extra), *state
        return reduction

    def _register_module(self, name: str) -> None:
        is_registered = name in cloudpickle.list_registry_pickle_by_value()
        if name in sys.modules and sys.modules[name].__name__ == name and not is_registered and is_user_code(name):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
