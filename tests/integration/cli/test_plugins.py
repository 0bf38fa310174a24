import re

import pytest

from rslossbench.registry.registry import PLURAL_BY_COMPONENT_TYPE, get_registry


def test_list_shows_all_components_or_one_type(cli):
    all_names, losses = cli("list").stdout.split(), cli("list losses").stdout.split()
    assert {"ca", "unet", "dubai"} <= set(all_names)
    assert {"ca", "unet"} & set(losses) == {"ca"}


@pytest.mark.parametrize(
    ("args", "expected"),
    [("losses ca", "loss.weight"), ("ca", "minus sign"), ("models unet", "model.decoder_channels"), ("dubai", "Roia")],
)
def test_list_name_shows_description_and_options(args, expected, cli):
    assert expected in cli(f"list {args}").stdout


def test_list_describes_every_component(cli):
    for component_type, plural in PLURAL_BY_COMPONENT_TYPE.items():
        for component in get_registry().list_components(component_type):
            description = cli(f"list {plural} {component.name}").stdout
            assert re.match(rf"{component.name}: an? {component_type}\w* of", description)


def test_list_unknown_name_suggests_closest(cli):
    assert "Did you mean 'losses'" in cli("list loses", status=1).stderr
    assert "Did you mean 'fpn'" in cli("list models fnp", status=1).stderr
