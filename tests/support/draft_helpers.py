import json
import re
import tomllib
from pathlib import Path

import numpy as np

from helpers import make_separable_scene, write_raster


def make_pair(seed):
    """Return a synthetic RGB image and its mask of 0 and 255."""
    scene = make_separable_scene("", np.random.default_rng(seed), (20, 24))
    return scene.images["rgb"], (scene.mask == 1) * np.uint8(255)


def write_pairs(image_template, mask_template, names, first_seed=0):
    """Write a pair for each name under `project`, and return the number of foreground pixels."""
    pixel_count = 0
    for seed, name in enumerate(names, start=first_seed):
        image, mask = make_pair(seed)
        write_raster(Path("project", image_template.replace("{}", str(name))), image)
        if mask_template:
            write_raster(Path("project", mask_template.replace("{}", str(name))), mask)
        pixel_count += np.count_nonzero(mask)
    return pixel_count


class GeneratedDataset:
    """The output of `data init`, and of `data inspect` after each placeholder has become the class "object"."""

    def __init__(self, cli, directory="project", output_path=None):
        path = Path(output_path or Path(directory, "dataset.toml"))
        self.text = cli("data init", directory, "-o", path).stdout
        self.config = tomllib.loads(self.text)
        self.sources = self.config["source"]
        completed_text = self.text.replace('["background"]', '["background", "object"]')
        path.write_text(re.sub(r'= "\?"', '= "object"', completed_text), encoding="utf-8")
        self.summaries = json.loads(cli("data inspect --json", path).stdout)["sources"]
        self.image_count = sum(summary["images"] for summary in self.summaries)
        self.object_pixel_count = sum(summary["pixels"].get("object", 0) for summary in self.summaries)
