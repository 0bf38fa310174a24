"""An earlier run that `--weights` names as the starting point."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rslossbench._utils.hashing import hash_file, hash_json
from rslossbench._utils.offline import forbid_downloads
from rslossbench.config import RunConfig, is_weights_path
from rslossbench.data.resolve import is_dataset_file
from rslossbench.data.spec import Split
from rslossbench.errors import UserError
from rslossbench.registry.component import Component
from rslossbench.registry.known_code import is_same_component
from rslossbench.registry.registry import get_registry
from rslossbench.runs.data_views import DataView, DataViewCache
from rslossbench.split_spec import is_random_split
from rslossbench.storage.layout import WEIGHTS_FILE
from rslossbench.storage.record import RunRecord
from rslossbench.storage.schema import RunMetadata


@dataclass(frozen=True)
class SourceRun:
    """A finished run that has one network."""

    path: Path
    metadata: RunMetadata

    @classmethod
    def find(cls, weights: str | None) -> Self | None:
        """Return the run that a value of `--weights` names, or None if the value is not a directory.

        Raises:
            UserError: If the directory is not a run, is damaged, or does not have exactly one network.
        """
        if not (weights and is_weights_path(weights) and Path(weights).is_dir()):
            return None
        record = RunRecord.open(Path(weights))
        if damage := record.directory.find_training_damage():
            raise damage
        config = record.metadata.config
        if config.members:
            raise UserError(
                f"--weights takes a run that has one network, and {weights} has the ensemble {config.model}. "
                "Train the member that you need as a run of its own, with --model."
            )
        if not config.is_network or config.networks != "one":
            content = "a network for each class" if config.is_network else f"the model {config.model}"
            raise UserError(f"--weights takes a run that has one network, and {weights} has {content}.")
        return cls(record.path, record.metadata)

    @property
    def weights_path(self) -> Path:
        """The run's weights file."""
        return self.path / WEIGHTS_FILE

    @property
    def identity(self) -> str:
        """A hash of the weights, and of the metadata that determines how they are loaded."""
        metadata = self.metadata
        inputs = metadata.model_dump(mode="json", include={"inputs": {"band_names"}})["inputs"]["band_names"]
        return hash_json([hash_file(self.weights_path), metadata.classes, list(metadata.bands.items()), inputs])

    def find_model(self) -> str:
        """Return a name by which this run's model can be loaded here.

        Raises:
            UserError: If the model is the user's own code, and is not available.
        """
        try:
            name = self._resolve_name("model")
        except UserError as error:
            raise UserError(f"--weights {self.path}: {error} Name it with --model.") from error
        if get_registry().has_object("model", name):  # only the objects of a request reach its workers
            raise UserError(f"The run {self.path} has the Python object {name} as its model. Pass it as model.")
        return name

    def has_model(self, model: Component) -> bool:
        """Return whether `model` is this run's model. The user's own code may have been moved or edited since."""
        return is_same_component(model, self.metadata.config.model, self.metadata.provenance.get("model"))

    def _resolve_name(self, component_type: str) -> str:
        name, identity = getattr(self.metadata.config, component_type), self.metadata.provenance.get(component_type)
        return get_registry().resolve_stored_name(component_type, name, identity)

    def iter_leakage_warnings(self, config: RunConfig, view: DataView, data_dir: Path | None) -> Iterator[str]:
        """Yield a warning if this run may have seen labels that the run of `config` on `view` must not see."""
        source, subject = self.metadata.config, f"The run {self.path.name}, which --weights names,"
        has_same_split = (source.split, source.holdout) == (config.split, config.holdout) and (
            source.seed == config.seed or not is_random_split(config.split, config.holdout)
        )
        if has_same_split and self.metadata.provenance.get("data") == view.fingerprint:
            return
        source_view = self._open_data(data_dir)
        if source_view is None:
            yield f"{subject} has a missing or changed dataset, so it is unknown whether it saw this run's test images."
            return
        trained_images = _get_image_hashes(source_view, "train")
        has_same_split &= (source_view.name, source_view.options) == (view.name, view.options)
        splits: tuple[Split, ...] = ("val", "test")
        shared_splits = [split for split in splits if trained_images & _get_image_hashes(view, split)]
        if shared_splits and not has_same_split:
            yield (
                f"{subject} trained on images of this run's {' and '.join(shared_splits)} data, so the scores may be "
                "too high. Use the same --dataset, --split and --holdout, and the same --seed for a random split."
            )
        if config.labels not in ("full", source.labels) and trained_images & _get_image_hashes(view, "train"):
            yield f"{subject} trained on labels that --labels {config.labels} hides."

    def _open_data(self, data_dir: Path | None) -> DataView | None:
        """Return the data that this run was trained on, or None if it is not available."""
        config, views = self.metadata.config, DataViewCache(lambda stage, completed, total: None)
        options = (self.metadata.given_options or config.options)["dataset"]
        with suppress(UserError), forbid_downloads():
            view = views.get_view(
                config.dataset if is_dataset_file(config.dataset) else self._resolve_name("dataset"),
                options,
                data_dir,
                config.labels,
                config.modalities,
                config.split,
                config.holdout,
                config.seed,
            )
            if not view.skip_reason and view.fingerprint == self.metadata.provenance.get("data"):
                return view
        return None


def _get_image_hashes(view: DataView, split: Split) -> set[str]:
    scenes = (scene for source in view.loaded.dataset.get_sources(split) for scene in source.scenes)
    return {raster.content_hash for scene in scenes for raster in scene.rasters.values() if raster.exists}
