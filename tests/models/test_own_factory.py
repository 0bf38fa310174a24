import inspect

import pytest

from rslossbench.models.own_factory import find_count_parameters, make_model_factory


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("n_channels, n_classes, bilinear=False", ("n_channels", "n_classes")),
        ("num_classes=21, in_chans=3", ("in_chans", "num_classes")),
        ("in_ch, out_channels=64, nclass=2", ("in_ch", "nclass")),
        ("input_nc, output_nc, width", ("input_nc", "output_nc")),
        ("in_channels=3, out_channels=(64, 128)", ("in_channels", None)),
        ("b, c, width=8", ("b", "c")),
        ("encoder, inputs, outputs", ("inputs", "outputs")),
        ("channels, num_classes", ("channels", "num_classes")),
        ("width, num_classes, channels=64", (None, "num_classes")),
    ],
)
def test_find_count_parameters_matches_common_names(signature, expected):
    parameters = inspect.signature(eval(f"lambda {signature}: None")).parameters
    assert find_count_parameters(list(parameters.values())) == expected


def test_make_model_factory_keeps_defaults_of_encoder_and_weights():
    factory = make_model_factory(lambda classes, bands, encoder="resnet34", weights=None: (bands, classes, weights))
    assert factory.budget == {"encoder": "resnet34"}
    assert factory.injected_names == ["encoder"]
    assert factory(5, 2) == (5, 2, None)
