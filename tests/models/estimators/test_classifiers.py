from functools import partial

import numpy as np
import pytest
from scipy import ndimage
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

from rslossbench.data.scenes import Imagery
from rslossbench.methods.base import EstimatorMethod
from rslossbench.models.estimators.elm import Elm
from rslossbench.models.estimators.svm import Svm

from helpers import make_block_mask, make_training_data


def make_noisy_scene(seed, num_classes=4, shape=(24, 30)):
    """Return an image with overlapping classes, and training data that labels a third of its pixels."""
    rng = np.random.default_rng(seed)
    truth = make_block_mask(rng, shape, num_classes)
    image = (rng.normal(size=(num_classes, 5))[truth] + rng.normal(size=(*shape, 5))).astype(np.float32)
    class_names = [f"c{index}" for index in range(num_classes)]
    mask = (truth + 1) * (rng.random(shape) < 1 / 3)
    return image, make_training_data(image, mask, dict(enumerate(["ignore", *class_names])), class_names)


@pytest.mark.parametrize(("seed", "num_classes"), [(0, 2), (1, 2), (2, 3), (3, 7)])
def test_exported_svm_matches_scikit_learn(seed, num_classes):
    image, data = make_noisy_scene(seed, num_classes)
    svm = Svm()
    svm.fit(data, seed)
    state, (values, labels) = svm.state(), data.sample_pixels(10_000)
    mean, std = values.mean(axis=0), values.std(axis=0)
    reference = SVC(C=state["all.c"].item(), gamma=state["all.gamma"].item(), break_ties=True)
    expected = reference.fit((values - mean) / std, labels).predict((image.reshape(-1, 5) - mean) / std)
    assert (svm.predict(Imagery({"rgb": image})).ravel() == expected).mean() > 0.995


def test_elm_output_weights_match_ridge_regression_on_hidden_layer():
    _, data = make_noisy_scene(0)
    elm = Elm(hidden=40)
    elm.fit(data, 0)
    state, (values, labels) = elm.state(), data.sample_pixels(10_000)
    activations = np.tanh((values - values.mean(0)) / values.std(0) @ state["all.weights"] + state["all.biases"])
    reference = Ridge(state["all.ridge"].item(), fit_intercept=False)
    reference.fit(activations.astype(float), 2 * np.eye(4)[labels] - 1)
    np.testing.assert_allclose(state["all.outputs"], reference.coef_.T, atol=1e-3)


@pytest.mark.parametrize("make_model", [Svm, partial(Elm, hidden=100)], ids=["svm", "elm"])
def test_cross_validation_selects_flexible_model_for_alternating_classes(make_model):
    rng = np.random.default_rng(0)
    image = rng.random((40, 40, 1), dtype=np.float32)
    truth = (image[..., 0] * 6).astype(np.uint8) % 2
    mask = (truth + 1) * (rng.random((40, 40)) < 0.2)
    model = make_model()
    model.fit(make_training_data(image, mask, {0: "ignore", 1: "a", 2: "b"}, ["a", "b"]), 0)
    assert (model.predict(Imagery({"rgb": image})) == truth).mean() > 0.93


def test_neighborhood_features_are_consistent_in_training_in_chunks_and_near_nodata(monkeypatch):
    image, data = make_noisy_scene(1)
    values, _ = data.sample_pixels(10_000)
    svm = Svm(neighbourhood=(3, 5), c=1, gamma=0.1)
    svm.fit(data, 0)
    labelled = data.train[0].scenes[0].codes[:] > 0
    local_means = [ndimage.uniform_filter(image, (size, size, 1))[labelled] for size in (3, 5)]
    np.testing.assert_allclose(svm.state()["scale"], np.hstack([values, *local_means]).std(axis=0), rtol=1e-4)

    expected = svm.predict(Imagery({"rgb": image}))
    monkeypatch.setattr("rslossbench.data.io.grid.VALUES_PER_CHUNK", 1)
    monkeypatch.setattr("rslossbench.models.estimators.base.VALUES_PER_CHUNK", 1)
    valid_mask = np.ones(image.shape[:2], bool)
    valid_mask[0, 0] = False
    chunks = list(EstimatorMethod(svm, 4).predict_chunks([(Imagery({"rgb": image}, [valid_mask]), lambda *_: True)]))
    actual = np.concatenate([chunk.classes for chunk in chunks])
    assert (len(chunks), actual[0, 0]) == (3, 255)
    assert np.array_equal(actual[3:], expected[3:])
    assert (actual[:3, :3] == expected[:3, :3]).sum() >= 6


def test_svm_rejects_even_neighborhood(cli):
    assert "odd numbers" in cli("run --dataset fields --model svm --set model.neighbourhood=4", status=1).stderr


@pytest.mark.parametrize("make_model", [Svm, partial(Elm, hidden=40)], ids=["svm", "elm"])
def test_predict_probabilities_with_unseen_class_is_indexed_by_dataset_class(make_model):
    rng = np.random.default_rng(0)
    truth = 2 * make_block_mask(rng, (12, 16), 2, size=4)
    image = (truth[..., None] + rng.normal(0, 0.1, (12, 16, 1))).astype(np.float32)
    model = make_model()
    model.fit(make_training_data(image, truth, {0: "a", 1: "b", 2: "c"}, ["a", "b", "c"]), 0)
    probabilities = model.predict_probabilities(Imagery({"rgb": image}))
    np.testing.assert_allclose(probabilities.sum(axis=-1), 1, atol=1e-6)
    assert np.array_equal(probabilities.argmax(axis=-1), truth)
    assert not probabilities[..., 1].any()
    assert probabilities[..., [0, 2]].min() > 0
