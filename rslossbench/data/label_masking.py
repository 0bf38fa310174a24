"""Implements `--labels`: simulates partially labelled sources by hiding classes of a fully labelled dataset."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.errors import Unsuitable


def hide_labels(dataset: Dataset, mode: str) -> Dataset:
    """Replace each training and validation source by one source per foreground class.

    A hidden class is mapped to background before any mask is decoded, so it never reaches a method. Test sources are
    unchanged.

    Args:
        dataset: A dataset whose sources all have a split.
        mode: "full" hides nothing. With "shared", every class is labelled on all scenes. With "disjoint", each class
            is labelled on different scene groups.

    Returns:
        The dataset with the new sources.

    Raises:
        Unsuitable: If the labels are already partial, if there is no background or only one other class, or if a
            class would have no training image.
    """
    if mode == "full":
        return dataset
    if not dataset.is_fully_labelled:
        raise Unsuitable(
            f"--labels {mode} requires a fully labelled dataset, such as toytown-full or dubai, "
            "but this dataset's labels are already partial."
        )
    foreground_classes = dataset.foreground_classes
    if dataset.background is None or len(foreground_classes) < 2:
        raise Unsuitable(
            f"--labels {mode} requires a dataset with a 'background' class and at least two others. "
            "If that class has another name, declare it in the dataset file, as in background = 'other'."
        )

    background_name = dataset.classes[dataset.background]
    full_sources = [*dataset.get_sources("train"), *dataset.get_sources("val")]
    groups_by_class = dataset.disjoint_groups or _assign_groups(full_sources, foreground_classes)
    sources = dataset.get_sources("test")
    trained_classes: set[str] = set()
    for source in full_sources:
        for name in foreground_classes:
            scenes = [
                scene for scene in source.scenes if mode == "shared" or _get_group(scene) in groups_by_class[name]
            ]
            if scenes:
                sources.append(partial_source := _create_single_class_source(source, name, background_name, scenes))
                if source.split == "train":
                    trained_classes.update(*partial_source.distinct_labels)
    if missing_classes := [name for name in foreground_classes if name not in trained_classes]:
        raise Unsuitable(
            f"--labels {mode} leaves no training image for {missing_classes[0]!r}: the dataset has too few images."
        )
    return replace(dataset, sources=sources)


def _get_group(scene: Scene) -> str:
    return scene.group or scene.name


def _assign_groups(sources: Sequence[Source], classes: Sequence[str]) -> Mapping[str, Collection[str]]:
    """Assign the scene groups to `classes` in round-robin order."""
    groups = list(dict.fromkeys(_get_group(scene) for source in sources for scene in source.scenes))
    return {name: set(groups[index :: len(classes)]) for index, name in enumerate(classes)}


def _create_single_class_source(
    source: Source, class_name: str, background_name: str, scenes: Sequence[Scene]
) -> Source:
    class_map = source.remap_classes(
        lambda classes: {name if name == class_name else background_name for name in classes}
    )
    return source.derive(class_name, scenes=scenes, renamed=class_map)
