from rslossbench.analysis.config_diff import flatten_config, format_settings, get_distinguishing_keys, get_varying_keys


def test_flatten_config_names_options_like_set():
    config = {"batch_size": 4, "modalities": ["hsi", "lidar"], "options": {"loss": {"class_weights": [1, 2]}}}
    assert format_settings(flatten_config(config)) == "batch size 4, modalities hsi+lidar, loss.class_weights [1, 2]"


def test_varying_keys_count_none_only_for_component_options():
    assert get_varying_keys([{"lr": 0.1, "loss.weight": 1}, {"lr": None, "loss.weight": None}]) == ["loss.weight"]


def test_distinguishing_keys_omit_hyperparameters_implied_by_model():
    settings = [{"model": "a", "steps": 1, "lr": 1}, {"model": "b", "steps": 2, "lr": 1}]
    assert get_distinguishing_keys([*settings, settings[1] | {"lr": 2}]) == ["model", "lr"]
