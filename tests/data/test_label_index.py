import tracemalloc
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from rslossbench.data import label_index
from rslossbench.data.label_index import LabelIndex
from rslossbench.data.sampling import CropSampler
from rslossbench.data.scenes import LabelledScene, LabelledSource
from rslossbench.data.stratified_tiles import sample_tiles
from rslossbench.labels.table import LabelTable


def make_source(code_arrays, labels=({0}, {1}, {2}), weight=1):
    """Return a source without imagery, in which code k + 1 means `labels[k]` and class 0 is background."""
    scenes = [
        LabelledScene(None, codes, (codes > 0).sum(axis=1), np.bincount(codes.ravel(), minlength=len(labels) + 1))
        for codes in code_arrays
    ]
    return LabelledSource("source", LabelTable.from_label_sets(labels, 3, 0), weight, scenes)


def make_random_codes(rng, shape, probabilities=(0.3, 0.6, 0.09, 0.01)):
    return rng.choice(len(probabilities), shape, p=probabilities).astype(np.uint8)


def compute_code_fractions(sampler, step_count=40):
    """Return the fraction of single-pixel crops by (source index, code)."""
    counts = Counter(
        (int(source_index), int(scene.codes[row, column]))
        for positions in map(sampler.get_positions, range(step_count))
        for source_index, (scene, row, column) in zip(positions.sources, positions.corners, strict=True)
    )
    return {key: count / counts.total() for key, count in counts.items()}


@pytest.mark.parametrize("seed", range(5))
def test_find_pixel_enumerates_each_stratum_in_row_major_order(seed, monkeypatch):
    monkeypatch.setattr(label_index, "_PIXELS_PER_BLOCK", 20)
    rng = np.random.default_rng(seed)
    source = make_source([make_random_codes(rng, rng.integers(1, 25, size=2)) for _ in range(4)])
    index = LabelIndex(source)
    assert index.pixel_counts.sum() == source.labelled_pixel_count
    for stratum, code_mask in enumerate(index.code_masks):
        expected = [(scene, *pixel) for scene in source.scenes for pixel in np.argwhere(code_mask[scene.codes])]
        assert [index.find_pixel(stratum, rank) for rank in range(index.pixel_counts[stratum])] == expected


@pytest.mark.parametrize("alternating", [False, True])
def test_balanced_sampler_equalizes_label_sets_within_source_weights(alternating):
    rng = np.random.default_rng(0)
    full = make_source([make_random_codes(rng, (40, 40)) for _ in range(3)], weight=3)
    # Codes 1 and 2 are both background, as after `--labels` has hidden a class.
    partial = make_source([make_random_codes(rng, (40, 40), (0.2, 0.585, 0.195, 0.02))], [{0}, {0}, {1}])
    sampler = CropSampler([full, partial], 100, 1, 0, 0, alternating, is_balanced=True)
    expected = {(0, 1): 1 / 4, (0, 2): 1 / 4, (0, 3): 1 / 4, (1, 1): 3 / 32, (1, 2): 1 / 32, (1, 3): 1 / 8}
    assert compute_code_fractions(sampler) == pytest.approx(expected, abs=0.02)
    assert compute_code_fractions(replace(sampler, is_balanced=False))[0, 3] < 0.02


@pytest.mark.parametrize(
    ("labels", "expected_codes"),
    [
        ([{1}, {1, 2}, {0, 1, 2}], [1, 2]),
        ([{0, 1, 2}, {0, 1, 2}, {0, 1, 2}, {1}], [1, 2, 3]),
    ],
    ids=["a coarse label counts, and one of all classes does not", "only labels of all classes occur"],
)
def test_balanced_sampler_uses_informative_labels(labels, expected_codes):
    source = make_source([np.array([[0, 1, 2, 3]], np.uint8)], labels)
    fractions = compute_code_fractions(CropSampler([source], 100, 1, 0, 0, is_balanced=True), 10)
    assert fractions == pytest.approx({(0, code): 1 / len(expected_codes) for code in expected_codes}, abs=0.05)


def test_balanced_sampler_depends_only_on_seed_and_step():
    source = make_source([make_random_codes(np.random.default_rng(seed), (30, 30)) for seed in range(9)])
    sampler = CropSampler([source], 4, 8, 1, 0, is_balanced=True)
    corners = [sampler.get_positions(step).corners for step in range(5)]
    assert replace(sampler, sources=[replace(source)]).get_positions(4).corners == corners[4] != corners[3]
    assert replace(sampler, seed=1).get_positions(4).corners != corners[4]


@pytest.mark.parametrize(("scene_count", "size", "max_read_count"), [(20_000, 512, 16 * 17), (1, 4000, 1016)])
def test_balanced_sampler_on_large_source_reads_few_blocks_in_bounded_memory(scene_count, size, max_read_count):
    row = np.resize(np.array([1, 1, 2, 3], np.uint8), size)
    reads = SimpleNamespace(count=0)

    class Codes:
        shape = (size, size)

        def __getitem__(self, rows):
            reads.count += 1
            return np.broadcast_to(row, self.shape)[rows].copy()

    source = make_source([])
    source.scenes.extend(LabelledScene(None, Codes(), None, np.bincount(row) * size) for _ in range(scene_count))
    tracemalloc.start()
    CropSampler([source], 16, 128, 0, 0, is_balanced=True).get_positions(0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reads.count <= max_read_count
    assert peak_bytes < 5e6


def estimate_code_counts(sample):
    return sample.weights @ [np.bincount(tile.ravel(), minlength=4)[1:] for tile in sample.codes]


@pytest.mark.parametrize("size", [1, 7])
def test_sample_tiles_with_enough_draws_covers_each_pixel_once(size):
    sources = [make_source([make_random_codes(np.random.default_rng(seed), (20, 30))]) for seed in range(2)]
    for source, sample in zip(sources, sample_tiles(sources, size, 6 * 600), strict=True):
        assert estimate_code_counts(sample).tolist() == source.scenes[0].pixel_count_by_code[1:].tolist()


@pytest.mark.parametrize("size", [1, 8])
def test_sample_tiles_has_every_label_and_unbiased_weights(size):
    codes = np.ones((100, 90), np.uint8)
    codes[10:40, 5:50], codes[70, 80:83], codes[:, :3] = 2, 3, 0
    source = make_source([codes])
    estimates = np.array([estimate_code_counts(*sample_tiles([source], size, 24, seed)) for seed in range(100)])
    assert (estimates[:, 2] == 3).all()
    assert estimates.mean(axis=0) == pytest.approx(source.scenes[0].pixel_count_by_code[1:], rel=0.05)
