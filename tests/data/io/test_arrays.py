from pathlib import Path

import h5py
import numpy as np
import pytest
import rasterio.shutil
import scipy.io
import tifffile
from PIL import Image
from pyproj import CRS

from rslossbench import UserError
from rslossbench.data.io.arrays import list_arrays
from rslossbench.data.io.formats import as_raster_source
from rslossbench.data.io.gdal import GdalFile

from format_helpers import read_pixels
from helpers import EAST, FULL_LABELS, NORTH, UTM, load_single_scene, make_georeference, write_raster
from io_helpers import get_load_error

CUBE = np.random.default_rng(0).integers(1, 30_000, size=(20, 20, 6)).astype(np.uint16)
PLANES = CUBE.transpose(2, 0, 1)
MASK = np.random.default_rng(1).integers(3, size=(20, 20)).astype(np.uint8)
TRANSFORM = (10, 0, EAST, 0, -10, NORTH)


def make_source(images, masks="m.png", **options):
    write_raster("m.png", MASK)
    return {"images": images, "masks": masks, "labels": FULL_LABELS, **options}


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_pages(path, pages, **options):
    first, *others = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=others, **options)


def write_series(path, arrays):
    with tifffile.TiffWriter(path) as writer:
        for array in arrays:
            writer.write(array)


def write_netcdf(path, variables, coordinates, is_classic=False):
    """Write `variables`, a mapping from a name to its dimensions, values and attributes, as xarray does."""
    variables = {**{name: ((name,), values, {}) for name, values in coordinates.items()}, **variables}
    variables["spatial_ref"] = ((), np.int32(0), {"crs_wkt": CRS(UTM).to_wkt("WKT1_GDAL")})
    if is_classic:
        with scipy.io.netcdf_file(path, "w") as file:
            for name, values in coordinates.items():
                file.createDimension(name, len(values))
            for name, (dimensions, values, attributes) in variables.items():
                file.createVariable(name, values.dtype, dimensions)[...] = values
                file.variables[name]._attributes.update(attributes)
        return
    with h5py.File(path, "w") as file:
        for name, (dimensions, values, attributes) in variables.items():
            file.create_dataset(name, data=values).attrs.update(attributes)
            if name in coordinates:
                file[name].make_scale(name)
            else:
                for axis, dimension in zip(file[name].dims, dimensions, strict=True):
                    axis.attach_scale(file[dimension])


def make_coordinates(y_order=1):
    offsets = np.arange(20) * 10 + 5.0
    return {"x": EAST + offsets, "y": (NORTH - offsets)[::y_order]}


WRITERS = {
    "a.h5": lambda path, array: write_hdf5(path, img=array, wavelengths=np.arange(6)),
    "group.he5": lambda path, array: write_hdf5(path, **{"GRIDS/Data Fields/cube": array.astype(">u2")}),
    "a.npz": np.savez_compressed,
    "batch.npy": lambda path, array: np.save(path, array[None]),
    "a.tif": tifffile.imwrite,
    "deflate.tif": lambda path, array: tifffile.imwrite(path, array, compression="zlib"),
    "big.tif": lambda path, array: tifffile.imwrite(path, array, bigtiff=True, byteorder=">"),
    "imagej.tif": lambda path, array: tifffile.imwrite(path, array, imagej=True),
    "a.ome.tif": tifffile.imwrite,
}


@pytest.mark.parametrize("filename", WRITERS)
@pytest.mark.parametrize("array", [CUBE, PLANES], ids=["last", "first"])
def test_array_file_in_any_format_and_axis_order_reads_same_cube(filename, array):
    WRITERS[filename](filename, array)
    assert np.array_equal(load_single_scene(make_source(filename))[0], CUBE)


@pytest.mark.parametrize("seed", range(4))
def test_array_file_random_window_equals_slice(seed):
    rng = np.random.default_rng(seed)
    height, width, band_count = rng.integers((33, 33, 5), (60, 60, 9))
    cube = rng.integers(1000, size=(height, width, band_count), dtype=np.uint16)
    rows, columns = (slice(*sorted(rng.choice(length, 2, replace=False))) for length in (height, width))
    for filename in ("a.h5", "a.npz", "batch.npy", "a.tif", "deflate.tif"):
        WRITERS[filename](filename, cube.transpose(2, 0, 1) if seed % 2 else cube)
        with as_raster_source(filename).open() as read_window:
            assert np.array_equal(read_window(rows, columns)[0], cube[rows, columns])


@pytest.mark.parametrize("filename", ["a.h5", "a.tif"])
def test_array_file_with_cubic_shape_requires_bands_first(filename):
    WRITERS[filename](filename, PLANES[:, :6, :6])
    write_raster("small.png", MASK[:6, :6])
    assert "bands_first = true or false" in get_load_error(make_source(filename, "small.png"))
    assert np.array_equal(load_single_scene(make_source(filename, "small.png", bands_first=True))[0], CUBE[:6, :6])


@pytest.mark.parametrize("filename", ["a.h5", "a.npz", "a.tif", "deflate.tif"])
def test_array_file_when_truncated_is_rejected(filename):
    WRITERS[filename](filename, PLANES)
    Path(filename).write_bytes(Path(filename).read_bytes()[:2000])
    assert filename in get_load_error(make_source(filename))


@pytest.mark.parametrize("mask", [MASK, MASK[None], MASK[..., None], MASK[None, ..., None]])
def test_container_with_image_and_mask_selects_each_by_variable(mask):
    write_hdf5("a.h5", **{"data/img": CUBE, "mask": mask})
    assert list_arrays(Path("a.h5")) == {"data/img": CUBE.shape, "mask": mask.shape}
    assert "a.h5:data/img" in get_load_error(make_source("a.h5"))
    pixels, labels = load_single_scene(make_source("*.h5:/data/img", "*.h5:mask"))
    assert np.array_equal(pixels, CUBE)
    assert np.array_equal(labels, MASK)


def test_array_file_with_batch_of_images_is_rejected():
    write_hdf5("a.h5", img=np.stack([CUBE, CUBE]))
    assert "Save each image as a separate file" in get_load_error(make_source("a.h5"))


@pytest.mark.parametrize(
    "write_file",
    [
        write_pages,
        write_series,
        lambda path, pages: write_pages(path, pages, compression="tiff_lzw"),
        lambda path, pages: write_pages(path, [*pages, pages[0][::2, ::2]]),
        lambda path, pages: write_series(path, [pages[0][::4, ::4], np.stack(pages), np.stack(pages)[:, ::2, ::2]]),
        lambda path, pages: write_pages(path, [*pages[:2], pages[2].astype(np.float32), *pages[3:]]),
    ],
)
def test_tiff_pages_of_full_size_are_bands(write_file):
    write_file("a.tif", list(PLANES))
    assert np.array_equal(load_single_scene(make_source("a.tif"))[0], CUBE)


def test_tiff_with_thumbnail_or_overviews_is_its_first_page():
    image = (CUBE[..., :3] % 256).astype(np.uint8)
    write_pages("thumbnail.tif", [image, image[::2, ::2]])
    write_raster("overviews.tif", image, driver="COG", overview_count=2, **make_georeference())
    for filename in ("thumbnail.tif", "overviews.tif"):
        assert isinstance(as_raster_source(filename), GdalFile)
        assert np.array_equal(read_pixels(filename), image)


@pytest.mark.parametrize("pages", [[CUBE[..., :3]] * 2, [*PLANES[:4], *PLANES[4:, ::2, ::2]]])
def test_tiff_with_color_pages_or_bands_of_several_sizes_is_rejected(pages):
    write_series("a.tif", pages)
    assert "Save each image as a separate file" in get_load_error(make_source("a.tif"))


def test_geotiff_pages_keep_georeference_and_nodata():
    for index, plane in enumerate(PLANES):
        write_raster("a.tif", plane, nodata=7, append_subdataset=index > 0, **make_georeference(size=10))
    metadata = as_raster_source("a.tif").metadata
    assert (metadata.grid.transform, metadata.nodata) == (TRANSFORM, 7)
    assert np.array_equal(read_pixels("a.tif"), CUBE)


@pytest.mark.parametrize("is_classic", [False, True])
@pytest.mark.parametrize("y_order", [1, -1])
@pytest.mark.parametrize("dimensions", [("band", "y", "x"), ("y", "x", "band"), ("x", "band", "y")])
def test_netcdf_cube_is_read_north_up_with_its_attributes(is_classic, y_order, dimensions):
    values = CUBE[::y_order].astype(np.int16).transpose([("y", "x", "band").index(name) for name in dimensions])
    attributes = {"_FillValue": np.int16(-1), "scale_factor": 0.5, "add_offset": 2.0, "grid_mapping": "spatial_ref"}
    coordinates = {**make_coordinates(y_order), "band": np.arange(6, dtype=np.int32)}
    write_netcdf("a.nc", {"cube": (dimensions, values, attributes)}, coordinates, is_classic)
    raster = as_raster_source("a.nc")
    assert (raster.metadata.grid.transform, CRS(raster.metadata.grid.crs)) == (TRANSFORM, CRS(UTM))
    assert {(band.nodata, band.scale, band.offset) for band in raster.metadata.bands} == {(-1, 0.5, 2)}
    with raster.open() as read_window:
        assert np.array_equal(read_window(slice(3, 9), slice(None))[0], CUBE[3:9])


@pytest.mark.parametrize("file_format", ["NC", "NC4"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_netcdf_written_by_gdal_equals_its_geotiff(file_format, dtype):
    write_raster("a.tif", CUBE.astype(dtype), **make_georeference(size=10))
    rasterio.shutil.copy("a.tif", "a.nc", driver="netCDF", format=file_format)
    assert as_raster_source("a.nc").metadata.grid.matches(as_raster_source("a.tif").metadata.grid)
    assert as_raster_source("a.nc").metadata.grid.is_georeferenced
    assert np.array_equal(read_pixels("a.nc"), CUBE.astype(dtype))


def test_netcdf_variables_are_stacked_only_if_named_like_bands_or_selected():
    variables = {name: (("y", "x"), PLANES[index], {}) for index, name in enumerate(["red", "green", "nir", "SCL"])}
    write_netcdf("bands.nc", variables, make_coordinates())
    assert np.array_equal(read_pixels("bands.nc"), CUBE[..., :3])
    assert [band.name for band in as_raster_source("bands.nc").metadata.bands] == ["red", "green", "nir"]
    write_netcdf("a.nc", {**variables, "cover": (("y", "x"), MASK, {})}, make_coordinates())
    with pytest.raises(UserError, match="or several as bands"):
        read_pixels("a.nc")
    for images in ("a.nc:nir,red", ["a.nc:nir", "a.nc:red"]):
        assert np.array_equal(load_single_scene(make_source(images, "a.nc:cover"))[0], CUBE[..., [2, 0]])


def test_bottom_up_netcdf_with_plain_array_mask_is_rejected():
    write_netcdf("a.nc", {"vv": (("y", "x"), PLANES[0], {})}, make_coordinates(-1))
    np.save("m.npy", MASK)
    assert "row order is ambiguous" in get_load_error(make_source("a.nc", "m.npy"))


def write_hdf5_cube(coordinates, units="", **attributes):
    with h5py.File("a.nc", "w") as file:
        variable = file.create_dataset("cube", data=PLANES[:2])
        variable.attrs.update(attributes)
        for axis, name in enumerate("yx", start=1):
            file.create_dataset(name, data=coordinates).make_scale(name)
            file[name].attrs["units"] = units
            variable.dims[axis].attach_scale(file[name])
    return as_raster_source("a.nc")


def test_netcdf_with_per_band_attributes_and_kilometers_has_their_metadata():
    attributes = {"scales": [0.5, 2], "add_offset": [1, 3], "nodata": 7, "band_names": ["nir", "red"]}
    metadata = write_hdf5_cube(500.5 + np.arange(20), "km", **attributes).metadata
    bands = [(band.name, band.scale, band.offset, band.nodata) for band in metadata.bands]
    assert bands == [("nir", 0.5, 1, 7), ("red", 2, 3, 7)]
    assert metadata.grid.transform == (1000, 0, 500_000, 0, -1000, 520_000)


def test_netcdf_with_pixel_indices_of_crop_is_not_flipped():
    assert np.array_equal(read_pixels(write_hdf5_cube(128 + np.arange(20))), CUBE[..., :2])


def test_netcdf_written_by_gdal_without_georeference_is_upright():
    write_raster("a.tif", CUBE)
    rasterio.shutil.copy("a.tif", "a.nc", driver="netCDF")
    assert np.array_equal(read_pixels("a.nc"), CUBE)


def test_envi_header_declares_reflectance_scale_but_no_band_colors():
    PLANES.tofile("a.bsq")
    fields = "samples = 20;lines = 20;bands = 6;data type = 12;interleave = bsq;byte order = 0"
    header = f"ENVI;{fields};default bands = {{4, 3, 2}};reflectance scale factor = 10000;"
    Path("a.hdr").write_text(header.replace(";", "\n"))
    assert {(band.scale, band.color) for band in as_raster_source("a.hdr").metadata.bands} == {(1e-4, None)}
