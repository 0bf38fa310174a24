"""Matches prediction files to a dataset's images by name."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from rslossbench._utils.text import fold_name
from rslossbench.data.decoding import SceneDecoder
from rslossbench.data.io.discovery import find_files
from rslossbench.errors import UserError


def match_prediction_files(
    scored_decoders: Sequence[SceneDecoder], all_decoders: Sequence[SceneDecoder], directory: Path
) -> dict[str, Path]:
    """Find the prediction for each scored image.

    A file matches by the longest suffix of SOURCE/PATH/NAME that identifies only one scored image.

    Args:
        scored_decoders: The scenes that need a prediction.
        all_decoders: The scenes of all splits, whose predictions may also be in `directory`.
        directory: The directory to search recursively.

    Returns:
        The file of each image, by imagery key.

    Raises:
        UserError: If an image has no file, or several.
    """
    names = _get_candidate_names(all_decoders)
    paths_by_name = _index_files(directory, {name for scene_names in names.values() for name in scene_names})
    images_by_name = defaultdict(set)
    for decoder in scored_decoders:
        for name in names[decoder]:
            images_by_name[name].add(decoder.imagery_key)
    unique_names = {name for name, images in images_by_name.items() if len(images) == 1}

    matches: dict[str, Path] = {}
    for decoder in scored_decoders:
        if usable_names := [name for name in names[decoder] if name in unique_names and name in paths_by_name]:
            matches.setdefault(decoder.imagery_key, _select_shallowest(paths_by_name[usable_names[0]], decoder))
    if unmatched := [decoder for decoder in scored_decoders if decoder.imagery_key not in matches]:
        example = unmatched[0]
        parts = PurePosixPath(example.source.root.name, example.scene.name).parts
        shortest_first = enumerate(reversed(names[example]), start=1)
        depth = next((depth for depth, name in shortest_first if name in unique_names), len(parts))
        raise UserError(
            f"{directory} has no prediction for {len({decoder.imagery_key for decoder in unmatched})} of the images, "
            f"such as {example.scene.first_image.name}. Name its prediction {'/'.join(parts[-depth:])}.tif."
        )
    return matches


def _get_candidate_names(decoders: Sequence[SceneDecoder]) -> dict[SceneDecoder, list[str]]:
    """Return the names that each scene's prediction may have, in order of preference."""
    file_stems = []
    if len({decoder.imagery_key for decoder in decoders}) == 1:  # a single scene need not be named after its files
        file_stems = [fold_name(Path(reader.raster.name).stem) for reader in decoders[0].readers.values()]
    return {
        decoder: [*file_stems, *_get_path_suffixes(f"{decoder.source.root.name}/{decoder.scene.name}")]
        for decoder in decoders
    }


def _index_files(directory: Path, valid_names: Collection[str]) -> dict[str, list[Path]]:
    """Index each file only by its longest valid name, so that b/2.tif never replaces a missing a/2.tif."""
    paths_by_name = defaultdict(list)
    for file in find_files("**/*", directory):
        if names := [name for name in _get_path_suffixes(file.name) if name in valid_names]:
            paths_by_name[names[0]].append(file.path)
    return paths_by_name


def _select_shallowest(paths: Sequence[Path], decoder: SceneDecoder) -> Path:
    """Return the least nested path, since a subdirectory may hold probabilities with the same filenames."""
    first, *others = sorted(paths, key=lambda path: len(path.parts))
    if others and len(others[0].parts) == len(first.parts):
        raise UserError(f"Both {first} and {others[0]} match the scene {decoder.scene.name!r}. Remove one.")
    return first


def _get_path_suffixes(name: str) -> list[str]:
    """Return ["a/b/c", "b/c", "c"] for "A/b/c"."""
    parts = fold_name(name).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
