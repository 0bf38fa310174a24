import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from rslossbench.visualization.colors import ERROR_COLOR, WHITE

FORMAT_1_RUN = Path(__file__).parents[1] / "storage" / "format-1" / "profile-net"


def read_gallery_images():
    page = Path("report/index.html").read_text(encoding="utf-8")
    return {
        name: np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB"))
        for name, data in re.findall(r'<img alt="(\w+)" src="data:[^,]+,([^"]+)"', page)
    }


def test_gallery_without_panel_files_splits_format_1_preview(cli):
    cli("report", FORMAT_1_RUN)

    images = read_gallery_images()
    assert list(images) == ["image", "labels", "prediction", "errors"]
    assert {image.shape for image in images.values()} == {(288, 384, 3)}
    figure = np.asarray(Image.open(FORMAT_1_RUN / "pictures" / "test-1.png"))
    height, width, _ = images["labels"].shape
    assert np.array_equal(images["labels"], figure[24 : 24 + height, 400 : 400 + width])
    is_error = (images["errors"] == ERROR_COLOR).all(axis=2)
    assert is_error.any()
    assert np.array_equal(is_error, (images["prediction"] != images["labels"]).any(axis=2))
    assert np.array_equal((images["errors"] == WHITE).all(axis=2), (images["labels"] == WHITE).all(axis=2))


def test_gallery_with_damaged_preview_is_omitted(cli):
    preview_path = shutil.copytree(FORMAT_1_RUN, Path("runs/copy")) / "pictures" / "test-1.png"
    preview_path.write_bytes(preview_path.read_bytes()[:1000])
    cli("report")
    assert not read_gallery_images()

    Image.new("RGB", (1576, 400)).save(preview_path)
    cli("report")
    assert not read_gallery_images()
