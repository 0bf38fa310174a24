"""Declares each option of a run once.

The CLI flags, the parameters of `rslossbench.run`, the keys of a suite file, the stored configuration and the run id
are all derived from the two models here.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from rslossbench._utils.options import Help, collect_options
from rslossbench.errors import UserError
from rslossbench.limits import MAX_BATCH_SIZE, MAX_CROP, MAX_JOBS, MAX_SEED, MAX_SMOOTHING_RADIUS, MAX_STEPS
from rslossbench.split_spec import NO_HOLDOUT, STANDARD_SPLIT, normalize_split

type OptionsByType = dict[str, dict[str, Any]]
"""The options of components, by component type and option name."""

DEFAULT_ENCODER = "resnet18"
NAMED_WEIGHTS = ("imagenet", "none")
"""The stored values of `--weights` that apply to any encoder."""
NO_SMOOTHING = "none"
AUTO_COMPILE_STEPS = 10_000
"""`--compile auto` compiles runs of this many steps or more."""

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "fast": {
        "model": "light-unet",
        "encoder": "mobilenetv3_large_100",
        "loss": "infill",
        "steps": 500,
        "batch_size": 12,
        "crop": 96,
        "lr": 3e-3,
    },
}
"""Values that override the dataset's recipe, for the options that the user omits."""

DATA_OPTIONS = ("dataset", "split", "holdout", "labels", "modalities")
ENCODER_OPTIONS = ("encoder", "weights")
"""They apply to the models that have a parameter of that name."""

DEPENDENT_OPTIONS: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "momentum": ("optimizer", ("sgd",)),
    "warmup": ("schedule", ("cosine", "polynomial", "constant")),
    "polynomial_power": ("schedule", ("polynomial",)),
}
"""For each option that applies only with certain values of another: the name of that option, and those values."""

# The recommended values are AdamW's. SGD barely learns at those rates, and a pretrained network collapses at high ones.
SGD_LR_FACTOR = 10
SGD_MAX_LR = 0.05
SGD_WEIGHT_DECAY = 1e-4

REPEATED_MEMBER_SEED_OFFSET = 1_000_000
"""Is added to the seed for each repetition of an ensemble's member, so that consecutive seeds share no network."""

_RECOMMENDED = "that of the dataset or model"


def _split_modalities(value: Any) -> Any:
    return [name.strip() for name in value.split("+")] if isinstance(value, str) else value


def normalize_weights(name: str | None) -> str | None:
    """Return the stored spelling of a value of `--weights`. "pretrained" is stored as its synonym "imagenet"."""
    if name and name.lower() in (*NAMED_WEIGHTS, "pretrained"):
        return name.lower().replace("pretrained", "imagenet")
    return name


def is_torchgeo_name(text: str) -> bool:
    """Return whether a value of `--weights` has the form of torchgeo's CLASS_Weights.MEMBER, and not of a filename."""
    return bool(re.fullmatch(r"\w+_weights\.(?!(?:pth?|ckpt|bin|pkl|tar|npz|safetensors)$)\w+", text, re.IGNORECASE))


def is_weights_path(text: str) -> bool:
    """Return whether a value of `--weights` is the path of a file or of a run directory."""
    return normalize_weights(text) not in NAMED_WEIGHTS and not is_torchgeo_name(text)


def parse_smoothing(text: str) -> tuple[str, int]:
    """Return the filter and the radius of a value of `--smoothing`. The radius of `NO_SMOOTHING` is 0.

    Raises:
        UserError: If `text` is malformed, or its radius is out of range.
    """
    if text.strip().lower() == NO_SMOOTHING:
        return NO_SMOOTHING, 0
    match = re.fullmatch(r"\s*(gaussian|guided)\s*:\s*([0-9]{1,9})\s*", text.lower())
    if not match or not 1 <= int(match[2]) <= MAX_SMOOTHING_RADIUS:
        raise UserError(
            f"--smoothing takes none, gaussian:R or guided:R, where the radius R is a whole number of pixels from 1 to "
            f"{MAX_SMOOTHING_RADIUS}, such as guided:4, not {text!r}."
        )
    return match[1], int(match[2])


def normalize_smoothing(text: str) -> str:
    """Return the stored spelling of a value of `--smoothing`."""
    filter_name, radius = parse_smoothing(text)
    return f"{filter_name}:{radius}" if radius else filter_name


def _round_step_count(warmup: float) -> int | float:
    return warmup if 0 < warmup < 1 else round(warmup)


def _normalize_encoder(name: str | None) -> str | None:
    return name and name.lower().removeprefix("tu-")  # smp's prefix for timm's names


def get_shared_value(member_values: Iterable[Mapping[str, Any]], name: str) -> Any:
    """Return the value of the option `name` if the serialized members to which it applies agree on it, or else None."""
    distinct_values = {values.get(name) for values in member_values} - {None}
    return distinct_values.pop() if len(distinct_values) == 1 else None


class EnsembleMember(BaseModel, frozen=True):
    """A model of an ensemble. `config` has the fields of its `RunConfig`, apart from the data and the seed."""

    weight: float
    config: dict[str, Any]

    @classmethod
    def from_config(cls, weight: float, config: "RunConfig") -> Self:
        """Describe the member that trains as the run of `config` does."""
        names = {"model", *ENCODER_OPTIONS, "loss", *TRAINING_OPTIONS, "options"}
        return cls(weight=weight, config=config.model_dump(include=names))


class RunConfig(BaseModel, frozen=True, extra="allow"):
    """The options that determine a run's result. Each takes several values in a grid.

    A field's default is part of the stored format, and must never change: a stored run that lacks the key is read
    with it, and the run id omits the options that have it. So a new option's default reproduces the earlier behavior.
    What new runs get is changed in a `Recipe`, a preset or a model's `budget`.
    """

    dataset: Annotated[
        str,
        Help(
            "See `list datasets`. Your own: a .toml file, FILE.py:NAME or MODULE:NAME.", "NAMES", "toytown (synthetic)"
        ),
    ] = "toytown"
    labels: Annotated[
        Literal["full", "shared", "disjoint"], Help("Hide labels, so that each class has a separate source.")
    ] = "full"
    modalities: Annotated[
        tuple[str, ...], BeforeValidator(_split_modalities), Help("The inputs to use.", "NAME[+NAME]", "all")
    ] = ()
    model: Annotated[
        str,
        Help(
            "See `list models`. An ensemble: cocnn+0.5*svm. Your own: FILE.py:NAME or MODULE:NAME.",
            "NAMES",
            "unet; frozen-vit for partial labels; profile-net+texture-net for a hyperspectral or sparse scene",
        ),
    ] = "unet"
    seed: Annotated[int, Field(ge=0, le=MAX_SEED), Help("Seeds the initial weights, the crops and a random split.")] = 0
    encoder: Annotated[str | None, AfterValidator(_normalize_encoder), Help("See `list encoders`.", "NAMES")] = (
        DEFAULT_ENCODER
    )
    weights: Annotated[
        str | None,
        AfterValidator(normalize_weights),
        Help(
            "The initial weights: pretrained (or imagenet), none, a checkpoint file, a run directory, or a name from "
            "`list weights`.",
            "WEIGHTS",
            _RECOMMENDED,
        ),
    ] = "imagenet"
    loss: Annotated[
        str | None,
        Help(
            "See `list losses`. A sum: marginal+0.5*dice. Your own: FILE.py:NAME or MODULE:NAME.",
            "NAMES",
            "ce on full labels, infill on partial ones",
        ),
    ] = None
    smoothing: Annotated[
        str,
        AfterValidator(normalize_smoothing),
        Help(
            "Filter the class probabilities within R pixels. guided keeps the edges of the imagery.",
            "none|gaussian:R|guided:R",
            "none, unless the dataset recommends one for its default model",
        ),
    ] = NO_SMOOTHING

    # Training options, which apply to networks alone. A field that is added to this class is one of them.
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS), Help("Training steps.", default=_RECOMMENDED)] = 400
    batch_size: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE), Help("Crops per step.", default=_RECOMMENDED)] = 16
    crop: Annotated[int, Field(ge=1, le=MAX_CROP), Help("The network's input size.", "PIXELS", _RECOMMENDED)] = 128
    lr: Annotated[
        float,
        Field(gt=0),
        Help(
            "The peak learning rate.",
            "RATE",
            f"{_RECOMMENDED}; for sgd, {SGD_LR_FACTOR} times that, up to {SGD_MAX_LR}",
        ),
    ] = 1e-3
    encoder_lr: Annotated[
        Annotated[float, Field(ge=0)] | Literal["same"],
        Help("The encoder's peak learning rate. same is --lr, and 0 is --freeze encoder.", "RATE|same"),
    ] = "same"
    freeze: Annotated[
        Literal["none", "encoder"], Help("encoder fixes its weights and batch norm statistics, and trains the decoder.")
    ] = "none"
    optimizer: Annotated[Literal["adamw", "sgd"], Help("The optimizer.")] = "adamw"
    momentum: Annotated[float, Field(ge=0, lt=1), Help("The momentum of --optimizer sgd.", "RATE")] = 0.9
    schedule: Annotated[
        Literal["one-cycle", "constant", "cosine", "polynomial"], Help("The learning rate schedule.")
    ] = "one-cycle"
    warmup: Annotated[
        float,
        Field(ge=0, le=MAX_STEPS),
        PlainSerializer(_round_step_count),
        Help("Linear warm-up steps or, below 1, a fraction of --steps. Not for one-cycle.", "STEPS|FRACTION"),
    ] = 0
    polynomial_power: Annotated[float, Field(gt=0), Help("The exponent of --schedule polynomial.", "POWER")] = 0.9
    weight_decay: Annotated[
        float, Field(ge=0), Help("The weight decay.", "RATE", f"0.01; {SGD_WEIGHT_DECAY} for sgd")
    ] = 0.01
    keep_checkpoint: Annotated[
        Literal["last", "best"],
        Help("best keeps the weights with the highest validation mIoU.", default="last; best with --early-stopping"),
    ] = "last"
    early_stopping: Annotated[
        int, Field(ge=0, le=MAX_STEPS), Help("Stop after N validations in a row without a higher mIoU. 0 never stops.")
    ] = 0
    validation_interval: Annotated[
        int,
        Field(ge=0, le=MAX_STEPS),
        Help("The steps between validations.", "STEPS", "0, for up to 8 validations, or 20 to select a checkpoint"),
    ] = 0
    sampling: Annotated[
        Literal["uniform", "balanced"], Help("balanced places crops on each class of a source equally often.")
    ] = "uniform"
    batches: Annotated[
        Literal["mixed", "alternating"], Help("Whether a batch mixes the sources or comes from one.")
    ] = "mixed"
    augment: Annotated[
        str, Help("See `list augmentations`. A chain: flips+scale+color. Your own: FILE.py:NAME.", "NAMES")
    ] = "flips"
    networks: Annotated[Literal["one", "per-class"], Help("per-class trains a binary network for each class.")] = "one"
    precision: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], Help("auto is the fastest that the device supports.")
    ] = "auto"

    options: OptionsByType = {"loss": {}, "model": {}, "dataset": {}}
    """The values of `--set`. A planned run holds those that differ from their defaults, and a stored run all."""
    members: list[EnsembleMember] = Field(default=[], exclude_if=lambda members: not members)
    """The models of an ensemble. The loss, encoder and training options above then only report what they share."""
    split: Annotated[
        str,
        AfterValidator(normalize_split),
        Help(
            "standard, kfold:K, random:N, random:5%, blocks:SIDE:SHARE:BUFFER or regions:SHARE.",
            "NAME",
            "that of the dataset",
        ),
    ] = STANDARD_SPLIT
    holdout: Annotated[
        Literal["none", "regions", "half"], Help("Take validation pixels from a scene's training pixels.")
    ] = NO_HOLDOUT

    @property
    def is_network(self) -> bool:
        """Whether the trainer trains the model, or a member, so that the loss and the training options apply."""
        return self.loss is not None or any(member.config.get("loss") for member in self.members)

    @property
    def member_configs(self) -> list["RunConfig"]:
        """The configuration of each of `members`, as a run on the same data."""
        data_values = {name: getattr(self, name) for name in DATA_OPTIONS}
        configs: list[RunConfig] = []
        for member in self.members:
            repetition = sum(config.model == member.config["model"] for config in configs)
            seed = (self.seed + repetition * REPEATED_MEMBER_SEED_OFFSET) % (MAX_SEED + 1)
            configs.append(RunConfig(**member.config, **data_values, seed=seed))
        return configs

    @property
    def warmup_steps(self) -> int:
        """The value of `warmup` as a number of steps."""
        return max(1, round(self.warmup * self.steps)) if 0 < self.warmup < 1 else round(self.warmup)

    @property
    def selects_checkpoint(self) -> bool:
        """Whether validation scores determine the final weights."""
        return self.keep_checkpoint == "best" or self.early_stopping > 0

    @property
    def network_signature(self) -> list[Any]:
        """The values that determine the operations of a forward pass, given the bands and classes."""
        model = [self.model, self.options["model"], self.encoder, self.freeze]
        return [*model, self.batch_size, self.crop, self.precision]

    def get_non_default_values(self) -> dict[str, Any]:
        """Return the options that apply to the run and differ from their fields' defaults, apart from `options`."""
        values = self.model_dump(exclude_defaults=True, exclude={"options", "members"})
        return {name: value for name, value in values.items() if value is not None}

    # A training option that does not apply is stored as null, and has its default in memory.
    @model_validator(mode="before")
    @classmethod
    def _drop_inapplicable_options(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {name: value for name, value in values.items() if value is not None or name not in TRAINING_OPTIONS}
        inapplicable_names = _find_inapplicable_options(values)
        return {name: value for name, value in values.items() if name not in inapplicable_names}

    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values: dict[str, Any] = handler(self)
        if "modalities" in values:
            values["modalities"] = list(values["modalities"])
        if member_values := [member.config for member in self.members]:
            return values | {name: get_shared_value(member_values, name) for name in values.keys() & TRAINING_OPTIONS}
        inapplicable_names = _find_inapplicable_options(vars(self)) if self.is_network else TRAINING_OPTIONS
        return values | dict.fromkeys(values.keys() & inapplicable_names)


def _find_inapplicable_options(values: Mapping[str, Any]) -> list[str]:
    """Return the `DEPENDENT_OPTIONS` that have no effect with `values`, in which a missing option has its default."""
    return [
        name
        for name, (required_name, required_values) in DEPENDENT_OPTIONS.items()
        if values.get(required_name, RUN_OPTIONS[required_name].field.default) not in required_values
    ]


class CommandConfig(BaseModel, frozen=True):
    """The other options of `run`. They are not stored with a run, and are not part of its id."""

    preset: Annotated[
        Literal["fast"] | None, Help("A model, loss and hyperparameters for dense labels, in place of the defaults.")
    ] = None
    set: Annotated[
        Any,
        Help("An option of the loss, model or another component, such as loss.weight=0.5,1.", "KIND.OPTION=VALUES"),
    ] = ()
    metric: Annotated[
        str | None, Help("Further metrics to compute, such as boundary-iou. See `list metrics`.", "NAMES")
    ] = None
    listener: Annotated[str | None, Help("Plugins that receive run events, such as a logger.", "NAMES")] = None
    executor: Annotated[str | None, Help("What executes the runs. See `list executors`.", "NAME", "local")] = None
    jobs: Annotated[int | None, Field(ge=1, le=MAX_JOBS), Help("Worker processes, each with one run at a time.")] = None
    checkpoint_seconds: Annotated[float, Field(ge=0), Help("The interval between checkpoints.")] = 45
    compile: Annotated[Literal["auto", "on", "off"], Help("auto compiles long runs on a GPU.")] = "auto"
    cuda_graphs: Annotated[Literal["on", "off"], Help("on replays training steps as CUDA graphs.")] = "on"
    score: Annotated[Literal["test", "val"], Help("The split to score. val leaves the test split unread.")] = "test"
    device: Annotated[str, Help("cpu, cuda, cuda:N or mps.", "DEVICE", "the fastest")] = "auto"
    out: Annotated[Path, Help("The parent of the run directories.", "DIR")] = Path("runs")
    data_dir: Annotated[
        Path | None, Help("The directory of named datasets.", "DIR", "$RSLOSSBENCH_DATA or the cache")
    ] = None


RUN_OPTIONS = collect_options(RunConfig)
OPTIONS = RUN_OPTIONS | collect_options(CommandConfig)
"""Every option of `run`, by name."""
GRID_AXES = ("preset", *RUN_OPTIONS)
"""The options whose values a grid crosses."""
MULTI_VALUE_OPTIONS = (*GRID_AXES, "set", "metric", "listener")
TRAINING_OPTIONS = tuple(
    name for name in RUN_OPTIONS if name not in (*DATA_OPTIONS, *ENCODER_OPTIONS, "model", "seed", "loss", "smoothing")
)
