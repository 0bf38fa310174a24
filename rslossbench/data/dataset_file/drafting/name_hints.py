"""Infers from the words in a relative path what a file contains and which split it belongs to."""

import re
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Literal

from rslossbench._utils.text import fold_name, normalize_text
from rslossbench.data.spec import Split

type Role = Literal["image", "mask"]

_MASK_WORD = (
    "mask|msk|label|lbl|gt|groundtruth|truth|ann|anno|annot|annotation|seg|segmap|segmentationclass|segmentationobject"
    "|target|ref|reference|classmap|labelmap|labelid|gtfine"
)
_IMAGE_WORD = "image|imagery|img|im|jpegimage|sat|satellite|ortho|orthophoto|input|photo|source"
_WEAK_MASK_WORD = "map|class|classes|segmentation|output|y"  # as in Massachusetts' sat/ and map/
_SPLITS_BY_WORD: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainset", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "tst"), "test"),
}
_SPLITS_BY_ABBREVIATION: dict[str, Split] = {"tr": "train", "ts": "test", "te": "test"}  # as in TRLabel and imagesTs
_ROLE_WORD = f"(?:{_MASK_WORD}|{_IMAGE_WORD})s?"
_SPLIT_WORD = "|".join(_SPLITS_BY_WORD)
_JOINED_WORDS = {("ground", "truth"), ("segmentation", "class"), ("segmentation", "object"), ("gt", "fine")}
_DERIVED_WORD = "(?:preview|thumb|thumbnail|quicklook|browse|overlay|legend|pred|prediction|predicted)s?"
_ALTERNATIVE_MASK_WORD = (
    "(?:colou?r|colou?red|rgb|vis|viz|visuali[sz]ation|instance|inst|segmentationobject|boundary|boundaries|eroded"
    "|conf|confidence)s?"
)
_AREA_WORD = "aoi|study|survey|surveyed|area|extent"


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the case-folded words of a file or directory name, such as ("train", "annot") for "trainannot_2"."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", normalize_text(name))
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", fold_name(spaced_name)):
        if words and (words[-1], word) in _JOINED_WORDS:
            words[-1] += word
        elif match := re.fullmatch(f"({_SPLIT_WORD})({_ROLE_WORD})|({_ROLE_WORD})({_SPLIT_WORD})", word):
            words += filter(None, match.groups())
        else:
            words.append(word)
    return tuple(words)


def get_name_role(name: str) -> Role | None:
    """Return the role that the last role word of a file or directory name denotes, as "mask" for "image_1_gt"."""
    words = split_words(name)
    if re.search(rf"\b(?:{_MASK_WORD})s? (?:image|img)s?\Z", " ".join(words)):  # as in "train-label-img"
        return "mask"
    for word in reversed(words):
        if re.fullmatch(_ROLE_WORD, word):
            return "mask" if re.fullmatch(f"(?:{_MASK_WORD})s?", word) else "image"
    other_words = [word for word in words if word not in _SPLITS_BY_WORD]
    return "mask" if len(other_words) == 1 and re.fullmatch(f"(?:{_WEAK_MASK_WORD})s?", other_words[0]) else None


def infer_role(path: PurePosixPath, variable: str | None = None) -> Role | None:
    """Return the role that a path suggests. Masks often keep their images' names, so "mask" takes precedence."""
    if variable and (variable_role := get_name_role(variable)):
        return variable_role
    directory_role = next(filter(None, map(get_name_role, reversed(path.parent.parts))), None)
    if directory_role == "image" and re.search(r"(?i)_(mask|label)s?\Z", path.parent.parent.name):
        directory_role = None  # as in iSAID's Semantic_masks/images
    stem_role = get_name_role(path.stem)
    return "mask" if "mask" in (directory_role, stem_role) else stem_role or directory_role


def get_name_split(name: str) -> Split | None:
    """Return the split that a file or directory name denotes, unless it names several."""
    words = split_words(name)
    splits = {_SPLITS_BY_WORD[word] for word in words if word in _SPLITS_BY_WORD}
    if len(words) == 2 and name.isalpha() and get_name_role(name):
        splits |= {_SPLITS_BY_ABBREVIATION[word] for word in words if word in _SPLITS_BY_ABBREVIATION}
    return splits.pop() if len(splits) == 1 else None


def infer_split(path: PurePosixPath) -> Split | None:
    """Return the split of the innermost directory that names one, or else that of the file name."""
    return next(filter(None, map(get_name_split, [*reversed(path.parent.parts), path.stem])), None)


def get_subject_words(path: PurePosixPath) -> set[str]:
    """Return the words of a path that denote neither a role nor a split, such as a city."""
    words = _get_words(path) - _SPLITS_BY_WORD.keys()
    return {word for word in words if not re.fullmatch(_ROLE_WORD, word)}


def is_derived_file(path: PurePosixPath) -> bool:
    """Return whether the path suggests a preview or a prediction."""
    return any(re.fullmatch(_DERIVED_WORD, word) for word in _get_words(path))


def count_alternative_words(path: PurePosixPath) -> tuple[int, int]:
    """Count, in the directories and in the stem, the words that suggest a colored or otherwise derived mask."""
    directory_count, stem_count = (
        sum(bool(re.fullmatch(_ALTERNATIVE_MASK_WORD, word)) for word in split_words(name))
        for name in (str(path.parent), path.stem)
    )
    return directory_count, stem_count


def is_area_name(name: str) -> bool:
    """Return whether a file name, such as "study_area", denotes only the outline of the surveyed area."""
    words = split_words(name)
    return bool(words) and all(re.fullmatch(_AREA_WORD, word) for word in words)


def _get_words(path: PurePosixPath) -> set[str]:
    return {word for name in (*path.parent.parts, path.stem) for word in split_words(name)}
