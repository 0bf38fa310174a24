from pathlib import Path

from rslossbench.data.io.formats import as_raster_source

from helpers import make_georeference, write_raster


def read_pixels(raster):
    """Return the stored values of a path or a raster source, as [H, W, bands]."""
    with as_raster_source(raster).open() as read_window:
        return read_window(slice(None), slice(None))[0]


def write_safe_product(directory, layers, offset):
    """Write a synthetic Sentinel-2 L2A product. `layers` maps names such as "B04_10m" to pixels."""
    for name, pixels in layers.items():
        resolution = name[-3:]
        options = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
        options |= make_georeference(size=int(resolution[:2]))
        write_raster(f"{directory}/GRANULE/L2A_1/IMG_DATA/R{resolution}/T33UVP_2023_{name}.jp2", pixels, **options)
        write_raster(f"{directory}/GRANULE/L2A_1/QI_DATA/MSK_DETFOO_{name[:3]}.jp2", pixels, **options)
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{index}">{offset}</BOA_ADD_OFFSET>' for index in range(13))
    Path(directory, "MTD_MSIL2A.xml").write_text(f"<Product><List>{offsets}</List></Product>")
