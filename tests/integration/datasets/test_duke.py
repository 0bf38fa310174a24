import json
import shutil

from rslossbench.datasets import duke

from dataset_helpers import write_duke
from helpers import FAST_RUN_OPTIONS


def test_duke_downloads_other_city_and_trains_with_hidden_labels(server, monkeypatch, cli, run_json):
    write_duke("staging", "Atlanta", table_name_format="{}{}Coords.csv")
    shutil.make_archive(server.directory / "3504308", "zip", "staging")
    monkeypatch.setattr(duke, "URL", server.url + "/{article}.zip")
    assert "3 images" in cli("data fetch duke --set dataset.city=atlanta").stdout
    [result] = run_json(f"{FAST_RUN_OPTIONS} --dataset duke --set dataset.city=Atlanta --labels shared")
    assert result["metrics"]["pixels"] > 0
    output = cli("data inspect duke --json --set dataset.city=Atlanta --set dataset.road_width_px=5").stdout
    assert json.loads(output)["sources"][0]["pixels"]["road"] == 3 * 5 * 70
