"""Restores the fitted method of a finished run."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from rslossbench.config import EnsembleMember, RunConfig
from rslossbench.errors import UserError
from rslossbench.methods.factory import build_method
from rslossbench.methods.smoothing import SmoothedPredictor
from rslossbench.registry.component import Component
from rslossbench.registry.known_code import get_source_hash, is_own_code, is_same_component
from rslossbench.registry.model_ensemble import list_members
from rslossbench.registry.registry import get_registry
from rslossbench.storage.layout import CONFIG_FILE, WEIGHTS_FILE
from rslossbench.storage.record import RunRecord

_logger = logging.getLogger("rslossbench")


def load_method(record: RunRecord, device: str, model: Any = None, smoothing: str | None = None) -> SmoothedPredictor:
    """Build the method of a run and load its weights. The run's dataset and loss need not be installed.

    Args:
        record: The finished run.
        device: A value of `--device`.
        model: For a run of the user's own model: an import path, an object, or several of them, among which the run's
            is selected. By default, the code is loaded from where the user has used it.
        smoothing: A value of `--smoothing` that replaces the run's.

    Returns:
        The method with its smoothing, ready to predict.

    Raises:
        UserError: If the run directory is damaged, its model is not available, or its weights do not match the model.
    """
    metadata, config = record.metadata, record.metadata.config
    identity, given_options = metadata.provenance.get("model"), (metadata.given_options or {}).get("model", {})
    if config.members:  # the identities and the options are keyed by the members' names
        members = []
        for member, member_config in zip(config.members, config.member_configs, strict=True):
            given_names = [key.removeprefix(f"{member_config.model}.") for key in given_options]
            member_identity = (identity or {}).get(member_config.model)
            resolved_config = _resolve_model(record, member_config, member_identity, given_names, model)
            members.append(EnsembleMember.from_config(member.weight, resolved_config))
        config = config.model_copy(update={"members": members})
    else:
        config = _resolve_model(record, config, identity, given_options, model)
    method = build_method(config, metadata.bands, metadata.classes, metadata.background, device)
    state = record.directory.read_weights()
    try:
        method.restore(state)
    except (RuntimeError, KeyError) as error:
        raise _make_mismatch_error(record, config.model) from error
    smoothing, value_ranges = smoothing or config.smoothing, metadata.inputs.value_ranges
    return SmoothedPredictor(method, smoothing, metadata.classes, metadata.background, value_ranges)


def _resolve_model(
    record: RunRecord, config: RunConfig, identity: Any, given_names: Collection[str], model: Any
) -> RunConfig:
    """Return the `config` of a single model, with the name and the options by which that model is created here."""
    is_own = is_own_code("model", config.model, identity)
    component = (
        _find_own_model(record, config.model, identity, model) if is_own else get_registry().get("model", config.model)
    )
    options = config.options | {"model": _get_model_options(config.options["model"], given_names, component, is_own)}
    if component.is_network != config.is_network:
        raise _make_mismatch_error(record, component.name)
    return config.model_copy(update={"model": component.name, "options": options})


def _make_mismatch_error(record: RunRecord, name: str) -> UserError:
    path, metadata = record.path / WEIGHTS_FILE, record.metadata
    if is_own_code("model", metadata.config.model, metadata.provenance.get("model")):
        return UserError(f"{path} does not match the model {name!r}. Use the code that the run was trained with.")
    return UserError(
        f"{path} does not match the installed model {name!r}. Install the versions that {CONFIG_FILE} lists."
    )


def _find_own_model(record: RunRecord, name: str, identity: Any, model: Any) -> Component:
    registry = get_registry()
    items = [] if model is None else registry.convert_objects("model", model)
    if not items:
        try:
            return registry.get("model", registry.resolve_stored_name("model", name, identity))
        except UserError as error:
            raise UserError(f"{error} Name it with --model FILE.py:NAME, or pass it as model= in Python.") from error
    registry.clear_import_path_cache()
    registry.add_objects(item for item in items if not isinstance(item, str))
    components = [registry.get("model", item) if isinstance(item, str) else item for item in items]
    candidates = [member for component in components for member in list_members(component)]
    related = [candidate for candidate in candidates if is_same_component(candidate, name, identity)]
    for candidate in related:
        if get_source_hash(candidate.identity) == get_source_hash(identity):
            return candidate
    candidates = related or candidates
    if len(candidates) != 1:
        raise UserError(f"It is unclear which value of --model is {name}, the model of {record.path}. Give only that.")
    _logger.warning(f"The code of the {candidates[0]} may differ from the code that {record.path} was trained with.")
    return candidates[0]


def _get_model_options(
    options: Mapping[str, Any], given_names: Collection[str], model: Component, is_own: bool
) -> dict[str, Any]:
    """Omit the defaults: one that JSON cannot represent is stored as its repr, so the model must supply it itself."""
    if is_own:
        names = {name for name, option in model.options.items() if option.has_literal_default or option.is_required}
        options = {name: value for name, value in options.items() if name in names or name in given_names}
    return {name: value for name, value in options.items() if not model.get_option(name).is_default(value)}
