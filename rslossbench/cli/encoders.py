"""The tables of `list encoders` and `list weights`."""

from fnmatch import fnmatchcase

from rslossbench.models.segmentation.torchgeo_weights import list_torchgeo_weights
from rslossbench.reporting.terminal import create_console


def print_encoders(pattern: str | None) -> None:
    """Print the values of `--encoder` that contain `pattern`. With a pattern, timm's pretrained tags are included."""
    import timm

    from rslossbench.models.segmentation.encoder_names import list_smp_encoders

    names = [*timm.list_models(), *(timm.list_pretrained() if pattern else ()), *list_smp_encoders()]
    _print_matches(dict.fromkeys(sorted(names), ""), pattern, "encoder")


def print_weights(pattern: str | None) -> None:
    """Print torchgeo's weights whose name, encoder or bands contain `pattern`."""
    details_by_name = {
        weights.name: f"{weights.encoder}  {' '.join(weights.bands)}"
        for weights in list_torchgeo_weights()
        if weights.encoder
    }
    _print_matches(details_by_name, pattern, "torchgeo weights")


def _print_matches(details_by_name: dict[str, str], pattern: str | None, noun: str) -> None:
    # Not a table, which would wrap or truncate the names that users copy.
    width = max(map(len, details_by_name))
    lines = (f"{name:{width}}  {details}".rstrip() for name, details in details_by_name.items())
    matches = [line for line in lines if fnmatchcase(line.lower(), f"*{(pattern or '').lower()}*")]
    create_console().print("\n".join(matches) or f"No name of {noun} matches {pattern!r}.", soft_wrap=True)
