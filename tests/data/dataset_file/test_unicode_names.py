import json
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest

from rslossbench.data.spec import Dataset, Scene, Source
from rslossbench.runs.settings import parse_settings
from rslossbench.suites.suite import Suite

from helpers import read_raster, write_dataset_file, write_raster, write_separable_source

COMPOSED, DECOMPOSED = (normalize(form, "forêt") for form in ("NFC", "NFD"))
parametrize_forms = pytest.mark.parametrize(("first", "second"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])


@parametrize_forms
def test_inspect_with_names_in_two_forms_treats_them_as_equal(cli, first, second):
    source = write_separable_source(first, [0])
    source |= {"images": {first: source["images"]}, "bands": {second: [1]}}
    source["labels"] = {"\ufeff0": "\ufeffbackground", 1: second.upper(), 2: "ignore"}
    Path(write_dataset_file(source, classes=["background", first])).rename(f"{first}.toml")
    [summary] = json.loads(cli("data inspect --json", f"{second}.toml", "--modalities", second).stdout)["sources"]
    assert (summary["name"], summary["modalities"]) == (COMPOSED, {COMPOSED: 1})
    assert summary["pixels"][COMPOSED] == (read_raster(f"{first}/gt/0.png") == 1).sum()


def test_inspect_with_one_name_in_two_forms_reports_duplicate(inspect):
    source = write_separable_source("a", [0])
    assert "used twice" in inspect(source, classes=["background", COMPOSED, DECOMPOSED], status=1)
    assert "used twice" in inspect(source | {"name": COMPOSED}, source | {"name": DECOMPOSED}, status=1)
    assert "given twice" in inspect(source | {"images": {COMPOSED: "a", DECOMPOSED: "b"}}, status=1)


@parametrize_forms
def test_evaluate_with_names_in_two_forms_finds_predictions(cli, first, second):
    source = write_separable_source("a", [0, 1], "test") | {"name": first}
    for index in (0, 1):
        write_raster(f"{first}/{second}/{index}.png", read_raster(f"a/gt/{index}.png"))
        write_raster(f"{first}/other/{index}.png", read_raster(f"a/gt/{1 - index}.png"))
    result = cli("evaluate --json --dataset", write_dataset_file(source), "--predictions", second)
    assert json.loads(result.stdout)["miou"] == 1


def test_parse_settings_normalizes_names():
    assert parse_settings([f"dataset.city={DECOMPOSED}"]) == {("dataset", "city"): [COMPOSED]}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_inspect_with_other_encoding_names_encoding_and_fix(cli, encoding):
    name = "road" if encoding == "utf-16-le" else COMPOSED
    Path("d.toml").write_text(f'classes = ["background", "{name}"]', encoding=encoding)
    message = cli("data inspect d.toml", status=1).stderr
    assert "not UTF-8 text" in message
    assert "Save it as UTF-8" in message


def test_inspect_with_byte_order_marks_in_concatenated_file_loads(cli):
    path = Path(write_dataset_file(write_separable_source("a", [0])))
    path.write_text("\ufeff" + path.read_text().replace("[[source]]", "\ufeff[[source]]"), encoding="utf-8")
    assert json.loads(cli("data inspect --json d.toml").stdout)["sources"][0]["name"] == "a"


def test_inspect_with_no_break_space_names_the_character(cli):
    Path("d.toml").write_text('classes =\u00a0["background", "road"]', encoding="utf-8")
    assert "NO-BREAK SPACE" in cli("data inspect d.toml", status=1).stderr


@parametrize_forms
def test_suite_with_names_in_two_forms_treats_them_as_equal(first, second):
    Path(f"{first}.toml").touch()
    text = f'dataset = "{second}.toml"\nbaseline = "{second}"\n[[profile."{first}".method]]\nname = "{first}"'
    Path("s.toml").write_text(text, encoding="utf-8")
    [method] = Suite.open("s.toml", profile=second, method=second).methods
    assert method.name == COMPOSED
    assert Path(*method.request.axes["dataset"]).is_file()


def test_dataset_with_class_names_in_two_forms_treats_them_as_equal():
    scenes = [Scene("a", {"rgb": np.zeros((2, 2, 3))}, np.zeros((2, 2), np.uint8))]
    source = Source("a", None, scenes, {0: "background", 1: "for\u00eat"})
    dataset = Dataset(["\ufeffbackground", "fore\u0302t"], [source])
    assert (dataset.background, dataset.foreground_classes) == (0, ["for\u00eat"])
