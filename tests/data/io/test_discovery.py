from pathlib import Path
from unicodedata import normalize

import pytest

from rslossbench import UserError
from rslossbench.data.io.discovery import find_files, pair_files


def create_and_pair_files(image_glob, mask_glob, *filenames):
    for name in filenames:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    images = find_files(image_glob, Path())
    masks = pair_files(images, find_files(mask_glob, Path()), "mask")
    return {image.path.as_posix(): mask.path.as_posix() for image, mask in zip(images, masks, strict=True)}


@pytest.mark.parametrize(
    ("image_glob", "mask_glob", "image", "mask"),
    [
        ("*.jpg", "*.png", "{}_sat.jpg", "{}_mask.png"),
        ("*_sat.jpg", "*_mask.png", "{}_sat.jpg", "{}_mask.png"),
        ("img/*.tif", "gt/*.png", "img/{}.TIF", "gt/{}.Png"),
        ("img", "gt/", "img/Tile{}.tif", "gt/tile{}.png"),
        ("img\\*.tif", "gt\\*.png", "img/image{}.tif", "gt/mask{}.png"),
        ("*/images/*.jpg", "*/masks/*.png", "Tile {}/images/part.jpg", "Tile {}/masks/part.png"),
        ("**/*.jpg", "**/*.png", "city{}/images/part.jpg", "city{}/masks/part.png"),
        ("*.jpg", "*.png", "M-33-{}.jpg", "M-33-{}_m.png"),
        ("*_2019.tif", "*_2020.png", "{}_2019.tif", "{}_2020.png"),
        ("*.jpg", "*.png", "Li\u00e8ge{}.jpg", "Lie\u0300ge{}.png"),
        ("a [1]/i/*.tif", "a [1]/m/*.png", "a [1]/i/{}.tif", "a [1]/m/{}.png"),
        ("a [1]", "b [1]", "a [1]/{}.tif", "b [1]/{}.png"),
    ],
)
def test_pair_files_matches_names_that_differ_systematically(image_glob, mask_glob, image, mask):
    expected = {image.format(name): mask.format(name) for name in ("1", "10", "2", "1_1")}
    assert create_and_pair_files(image_glob, mask_glob, *expected, *expected.values()) == expected


def test_find_files_skips_sidecars_and_hidden_files():
    unrelated_files = ["i/a.tif.aux.xml", "i/a.tfw", "i/Thumbs.db", "i/._a.tif", "m/.DS_Store"]
    assert len(create_and_pair_files("i/*", "m/*", "i/a.tif", "i/b.tif", "m/a.png", "m/b.png", *unrelated_files)) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a_sat.jpg b_sat.jpg c_sat.jpg a_mask.png c_mask.png", r"^No mask for b_sat\.jpg\. Files"),
        ("a_sat.jpg a_mask.png b_mask.png", r"^No image for the mask b_mask\.png\. Files"),
        ("1.jpg 2.jpg 3.jpg 1.png 3.png 4.png", r"No mask for 2\.jpg\. No image for the mask 4\.png"),
        ("t_1_1.jpg t_1_2.jpg t_2_1.png t_2_2.png", "No mask for t_1_1"),
        ("austin1.jpg austin2.jpg chicago1.png chicago2.png", "No mask for austin1"),
        ("a.jpg b.jpg a.png a.PNG b.png", "have the same name"),
    ],
)
def test_pair_files_reports_unpaired_and_ambiguous_files(files, message):
    with pytest.raises(UserError, match=message):
        create_and_pair_files("*.jpg", "*.png", *files.split())


@pytest.mark.parametrize(("stored_form", "typed_form"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("pattern", ["Liège/été_*.tif", "*/été_1.tif", "**/?t?_*.tif", "Liège/été_1.tif", "Liège"])
def test_find_files_matches_any_unicode_form_and_skips_macos_metadata(stored_form, typed_form, pattern):
    paths = [
        Path(normalize(stored_form, name)) for name in ("Liège/été_1.tif", "Liège/._été_1.tif", "__MACOSX/été_1.tif")
    ]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    [file] = find_files(normalize(typed_form, pattern), Path())
    assert file.path.samefile(paths[0])
    assert file.name.endswith("été_1")


def test_find_files_with_adjacent_numbers_has_distinct_wildcard_text(tmp_path):
    for name in ("site1/12.png", "site11/2.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert [file.wildcard_text for file in find_files("site*/*.png", tmp_path)] == ["1_12", "11_2"]
