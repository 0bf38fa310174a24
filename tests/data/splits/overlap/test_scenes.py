import itertools

import numpy as np
import pytest
from scipy import ndimage

from rslossbench.data.spec import SPLITS
from rslossbench.data.splits.overlap import candidates, scenes

from chip_helpers import ChipWriter, make_grid_boxes, make_terrain
from helpers import load_dataset, make_georeference, write_raster

LOGO = np.kron(np.random.default_rng(0).integers(2, size=(6, 8, 1)), np.full((2, 2, 3), 255))
RANDOM_BOXES = np.random.default_rng(0).integers((0, 0, 60, 60), (70, 70, 90, 90), size=(8, 4)).tolist()


def add_logo(chip):
    chip[-12:, -16:] = LOGO
    return chip


def get_placements(data):
    return [decoder.scene.placement for decoder in data.decoders]


def assert_separated(writer, data):
    train, val, test = (writer.compute_coverage(data, split) for split in SPLITS)
    assert val.max() == test.max() == 1
    for coverage, other_coverage in itertools.combinations((train, val, test), 2):
        assert ndimage.distance_transform_cdt(coverage == 0)[other_coverage > 0].min() >= 4


@pytest.mark.parametrize(
    ("boxes", "options"),
    [
        pytest.param(make_grid_boxes(160, 80, 40), {}, id="half"),
        pytest.param(make_grid_boxes(160, 59, 51), {"suffix": "jpg", "quality": 75}, id="jpeg strip"),
        pytest.param(make_grid_boxes(160, 64, 53), {"suffix": "jpg", "augment": True}, id="jpeg flipped"),
        pytest.param(RANDOM_BOXES, {"suffix": "jpg", "augment": True}, id="jpeg random crops"),
        pytest.param([(0, 0, 84, 84), (78, 79, 80, 80)], {"augment": True}, id="corner"),
        pytest.param(make_grid_boxes(160, 56, 35), {"suffix": "jpg", "convert": add_logo}, id="logo"),
        pytest.param(
            RANDOM_BOXES, {"suffix": "tif", "convert": lambda chip: chip[..., 0] * np.uint16(99)}, id="uint16"
        ),
        pytest.param(
            RANDOM_BOXES,
            {"suffix": "npy", "convert": lambda chip: np.tile((chip - chip.mean()) / chip.std(), 3)},
            id="standardized float",
        ),
    ],
)
def test_locate_scenes_with_overlapping_chips_separates_splits_and_scores_pixels_once(boxes, options):
    writer = ChipWriter()
    data = load_dataset(writer.write_source("a", make_terrain(0), boxes, **options))
    assert {placement and placement.frame for placement in get_placements(data)} == {"mosaic 0"}
    assert_separated(writer, data)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("content", ["smooth", "logo", "logo on water", "padding"])
def test_locate_scenes_with_adjacent_chips_finds_no_overlap(content, suffix):
    image, convert = make_terrain(0), add_logo
    if content == "smooth":
        image, convert = ndimage.gaussian_filter(image, (2, 2, 0)), np.asarray
    elif content == "logo on water":
        image = np.random.default_rng(0).integers(40, 46, image.shape, dtype=np.uint8)
    elif content == "padding":
        convert = lambda chip: np.pad(chip[:12], ((0, 36), (0, 0), (0, 0)))  # noqa: E731
    boxes = make_grid_boxes(144, 48, 48)
    assert not any(get_placements(load_dataset(ChipWriter().write_source("a", image, boxes, suffix, convert=convert))))


@pytest.mark.parametrize("content", ["ramp", "checkerboard", "blur"])
def test_locate_scenes_with_similar_synthetic_chips_finds_no_overlap(content):
    rng, (rows, columns) = np.random.default_rng(0), np.indices((192, 192))
    if content == "blur":
        image = 128 + 1000 * ndimage.gaussian_filter(rng.normal(size=rows.shape), 12)
    else:
        pattern = 2 * (rows % 48 + columns % 48) if content == "ramp" else (rows // 8 + columns // 8) % 2 * 120
        image = pattern + rng.normal(30, 2, rows.shape)
    source = ChipWriter().write_source("a", image.clip(0, 255).astype(np.uint8), make_grid_boxes(192, 48, 48))
    assert not any(get_placements(load_dataset(source)))


def test_locate_scenes_with_several_parents_keeps_each_in_one_split():
    writer = ChipWriter()
    for seed in range(5):
        source = writer.write_source("a", make_terrain(seed, 64), make_grid_boxes(64, 40, 24))
    data = load_dataset(source)
    mosaics = [[decoder.scene.placement.mosaic for decoder in data.get_decoded_scenes(split)] for split in SPLITS]
    assert [(len(indices), len(set(indices))) for indices in mosaics] == [(12, 3), (4, 1), (4, 1)]


@pytest.mark.parametrize("georeferenced_source", [None, "train", "test"])
def test_locate_scenes_with_explicit_splits_removes_training_pixels_from_test(georeferenced_source):
    writer, image = ChipWriter(), make_terrain(0)
    sources = []
    for split, (top, left) in {"train": (0, 0), "test": (50, 60)}.items():
        options = (
            {"suffix": "tif", **make_georeference(left, top)} if split == georeferenced_source else {"suffix": "jpg"}
        )
        sources.append(writer.write_source(split, image, [(top, left, 100, 100)], **options) | {"split": split})
    data = load_dataset(*sources)
    expected = np.zeros((160, 160), int)
    expected[50:150, 60:160], expected[:100, :100] = 1, 0
    assert np.array_equal(writer.compute_coverage(data, "test"), expected)
    assert "overlapping images" in data.warnings[-1]


def test_locate_scenes_with_resolution_excludes_overlap_in_resampled_pixels():
    writer, image = ChipWriter(), make_terrain(0)
    sources = [
        writer.write_source(split, image, [box]) | {"split": split, "pixel_size_m": 1}
        for split, box in {"train": (0, 0, 100, 100), "test": (50, 60, 100, 100)}.items()
    ]
    [source] = load_dataset(*sources, resolution_m=2).get_labelled_sources("test")
    assert source.labelled_pixel_count == 50 * 50 - 25 * 20


def test_locate_scenes_with_brightened_jpeg_copy_removes_it_from_test():
    writer, image, boxes = ChipWriter(), make_terrain(0), [(0, 0, 64, 64), (90, 90, 64, 64)]
    train = writer.write_source("a", image, boxes[:1]) | {"split": "train"}
    test = writer.write_source("b", image // 2 + 100, boxes, "jpg", augment=True) | {"split": "test"}
    assert writer.compute_coverage(load_dataset(train, test), "test").sum() == 64 * 64


@pytest.mark.parametrize("is_same_ground", [True, False])
def test_assign_splits_with_two_sources_of_equal_chip_names_separates_splits_in_both(is_same_ground):
    boxes, writers = make_grid_boxes(160, 80, 40), [ChipWriter(), ChipWriter()]
    sources = [
        writers[0].write_source("a", make_terrain(0), boxes),
        writers[1].write_source("b", make_terrain(1), boxes if is_same_ground else boxes[4:] + boxes[:4]),
    ]
    data = load_dataset(*sources)
    coverages = np.zeros((2, len(SPLITS), 160 * 160), bool)
    for split_index, split in enumerate(SPLITS):
        for decoder, scene in data.get_decoded_scenes(split).items():
            index = "ab".index(decoder.source.root.name)
            coverages[index, split_index, writers[index].pixel_indices[decoder.scene.name][scene.codes[:, :] > 0]] = (
                True
            )
    assert coverages.any(axis=2).all()
    assert coverages.sum(axis=1).max() == 1
    assert not is_same_ground or np.array_equal(*coverages)


def test_locate_scenes_reuses_cached_result_until_an_image_changes(monkeypatch):
    writer = ChipWriter()
    source = writer.write_source("a", make_terrain(0), [(0, 0, 64, 64), (20, 20, 64, 64)])
    expected = get_placements(load_dataset(source))
    with monkeypatch.context() as context:
        context.delattr(scenes, "find_mosaics")
        assert get_placements(load_dataset(source)) == expected
    write_raster(f"a/{next(iter(writer.pixel_indices))}.png", make_terrain(1, 64))
    assert all(expected)
    assert not any(get_placements(load_dataset(source)))


def test_find_candidates_with_batches_equals_single_images(monkeypatch):
    terrain = make_terrain(0).mean(axis=2, dtype=np.float32) + np.random.default_rng(0).random((160, 160), np.float32)
    images = [terrain[top : top + 60, left : left + 50].copy() for top, left, *_ in make_grid_boxes(160, 60, 33)]
    images[1][:9, :13] = np.nan

    def find_alignments():
        rows = candidates.find_candidates([image.shape for image in images], images.__getitem__, lambda *_: None)
        return set(map(tuple, rows[:, 1:].tolist()))

    alignments = find_alignments()
    monkeypatch.setattr(candidates, "PIXELS_PER_CHUNK", 1)
    assert (1, 0, 0, 33, 0) in alignments
    assert alignments == find_alignments()
