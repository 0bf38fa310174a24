import pytest

DEMO_OPTIONS = "--loss ce,ca --model unet"


@pytest.mark.timeout(900)
def test_demo_shows_ca_outperforming_ce(cli, run_json):
    assert "toytown (synthetic data)" in cli(f"run {DEMO_OPTIONS}").stdout
    ce_miou, ca_miou = (result["metrics"]["miou"] for result in run_json(DEMO_OPTIONS))
    assert ca_miou > 0.55
    assert ce_miou < ca_miou - 0.2
