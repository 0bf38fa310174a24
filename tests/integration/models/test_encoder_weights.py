import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from rslossbench import UserError
from rslossbench.models.segmentation.smp import SmpArchitecture

from helpers import run_cli_process

ENCODER = "test_resnet"
ONE_STEP_OPTIONS = (
    f"--dataset tiny --steps 1 --batch-size 2 --score val --precision float32 --encoder {ENCODER} --crop 32 "
    "--set model.decoder_channels=[16,16,8,8,8]"
)


def build_unet(weights, band_count=3):
    return SmpArchitecture("unet")(band_count, 3, encoder=ENCODER, weights=weights, crop=64)


def create_state_dict(encoder=ENCODER, **options):
    return timm.create_model(encoder, **options).state_dict()


def save_state_dict(state_dict, filename):
    (save_file if filename.endswith(".safetensors") else torch.save)(state_dict, filename)


@pytest.fixture
def model_hub(tmp_path, monkeypatch):
    """A loopback model hub that serves its `files` by name, and records the `requests` for them."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            filename = self.path.rpartition("/")[2]
            hub.requests.append(filename)
            content = hub.files.get(filename, b"")
            self.send_response(200 if content else 404)
            headers = {"ETag": f'"{hub.get_etag(content)}"'} if content else {"X-Error-Code": "EntryNotFound"}
            for key, value in {**headers, "X-Repo-Commit": "0" * 40, "Content-Length": len(content)}.items():
                self.send_header(key, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files, hub.requests = {}, []
        hub.get_etag = lambda content: hashlib.sha256(content).hexdigest()
        url, cache_directory = f"http://127.0.0.1:{hub.server_port}", str(tmp_path / "hub")
        # huggingface_hub reads the environment on import: child processes use it, and this one uses the constants.
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", cache_directory)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        constants = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache_directory,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 60,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        huggingface_hub.close_session()  # a session keeps the proxy settings that it was created with
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield hub
        hub.shutdown()
        huggingface_hub.close_session()


def test_unavailable_pretrained_weights_stop_the_grid(model_hub, cli):
    stderr = cli(f"run {ONE_STEP_OPTIONS} --model pixel,unet --weights imagenet", status=1).stderr
    assert f"Cannot fetch the pretrained weights of '{ENCODER}'" in stderr
    assert "--weights none" in stderr
    assert "Traceback" not in stderr
    assert "model.safetensors" in model_hub.requests
    assert not Path("runs").exists()


@pytest.mark.parametrize(("filename", "uses_new_process"), [("model.safetensors", True), ("pytorch_model.bin", False)])
def test_pretrained_weights_are_downloaded_once_and_then_read_from_cache(
    filename, uses_new_process, model_hub, run_json
):
    state_dict = create_state_dict()
    save_state_dict(state_dict, filename)
    model_hub.files[filename] = Path(filename).read_bytes()
    options = f"{ONE_STEP_OPTIONS} --model unet,fpn --weights imagenet --lr 1e-12"
    options += " --set model.decoder_pyramid_channels=16 --set model.decoder_segmentation_channels=64"
    results = run_json(f"{options} --seed 0,1")
    assert [result["status"] for result in results] == ["finished"] * 4
    assert model_hub.requests.count(filename) == 2  # one HEAD and one GET
    for result in results:
        weights = load_file(Path(result["path"], "weights.safetensors"))
        torch.testing.assert_close(weights["network.encoder.model.conv1.0.weight"], state_dict["conv1.0.weight"])
    model_hub.requests.clear()
    if uses_new_process:  # which has only the disk cache
        process = run_cli_process(*f"run --json {options} --seed 2".split())
        assert process.returncode == 0, process.stderr
        results = json.loads(process.stdout)
    else:
        results = run_json(f"{options} --seed 2")
    assert [result["status"] for result in results] == ["finished"] * 2
    assert model_hub.requests == []


@pytest.mark.parametrize("has_checksum", [True, False])
def test_damaged_pretrained_weights_are_downloaded_again_or_rejected(has_checksum, model_hub):
    save_state_dict(create_state_dict(), "model.safetensors")
    model_hub.files["model.safetensors"] = content = Path("model.safetensors").read_bytes()
    if not has_checksum:
        model_hub.get_etag = len
    damaged_content = content[:-8] + b"damaged!" if has_checksum else content[:-8]
    build_unet("imagenet")
    [path] = Path("hub").rglob("model.safetensors")
    path.write_bytes(damaged_content)
    build_unet("imagenet")
    assert path.read_bytes() == content

    path.write_bytes(damaged_content)
    model_hub.files.clear()
    with pytest.raises(UserError, match="safetensors is damaged"):
        build_unet("imagenet")


@pytest.mark.parametrize(("file_band_count", "band_count"), [(3, 3), (3, 1), (13, 13)])
@pytest.mark.parametrize("filename", ["weights.safetensors", "weights.pth"])
def test_weights_file_is_loaded_and_adapted_to_band_count(filename, file_band_count, band_count):
    state_dict = create_state_dict(in_chans=file_band_count, num_classes=0)
    save_state_dict(state_dict, filename)
    actual = build_unet(filename, band_count).encoder.model.state_dict()
    expected_first_conv = state_dict["conv1.0.weight"]
    if band_count != file_band_count:
        expected_first_conv = expected_first_conv.sum(dim=1, keepdim=True)
    torch.testing.assert_close(actual["conv1.0.weight"], expected_first_conv)
    assert torch.equal(actual["layer4.0.conv2.weight"], state_dict["layer4.0.conv2.weight"])


@pytest.mark.parametrize(
    "make_state_dict",
    [
        lambda: {name.replace("layer", "stage"): tensor for name, tensor in create_state_dict().items()},
        lambda: create_state_dict("resnet10t"),
        lambda: create_state_dict(layers=(2, 1, 1, 1)),
        lambda: {name: tensor for name, tensor in create_state_dict().items() if "running" not in name},
    ],
    ids=["other keys", "other encoder", "deeper encoder", "no batch norm statistics"],
)
def test_mismatched_weights_file_is_rejected(make_state_dict):
    save_file(make_state_dict(), "weights.safetensors")
    with pytest.raises(UserError, match=r"weights\.safetensors") as exc_info:
        build_unet("weights.safetensors", band_count=4)
    assert len(str(exc_info.value)) < 250


def test_pickled_object_is_rejected():
    torch.save(torch.nn.Linear(1, 1), "weights.pth")
    with pytest.raises(UserError, match="Cannot read the weights"):
        build_unet("weights.pth")


def test_run_id_depends_on_content_of_weights_file_and_not_on_its_path(run_json):
    options = f"{ONE_STEP_OPTIONS} --model unet --weights"
    save_file(create_state_dict(), "a.safetensors")
    [first] = run_json(options, "a.safetensors")
    Path("a.safetensors").rename("b,c.safetensors")
    assert run_json(options, "b,c.safetensors")[0]["status"] == "cached"
    save_file(create_state_dict(), "a.safetensors")
    assert run_json(options, "a.safetensors")[0]["id"] != first["id"]
