import pytest
import torch
from torch._dynamo.testing import CompileCounter

from rslossbench.training.compilation import _compile_function

OPTIONS = (
    "--dataset tiny --set dataset.rows=16 --set dataset.columns=16 --steps 2 --score val --device cpu --compile on"
)


@pytest.fixture
def compile_counter(monkeypatch):
    """Replace the backend of `torch.compile` with one that counts the compiled frames."""
    counter, original_compile = CompileCounter(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, mode, **kwargs: original_compile(function, backend=counter, **kwargs)
    )
    _compile_function.cache_clear()
    torch.compiler.reset()
    yield counter
    _compile_function.cache_clear()
    torch.compiler.reset()


def test_runs_with_same_model_compile_once(run_json, compile_counter):
    run_json(f"{OPTIONS} --model unet --encoder test_resnet --crop 32 --batch-size 2 --loss ce,ca --seed 0,1")
    assert compile_counter.frame_count == 1


@pytest.mark.parametrize(("model", "frame_count"), [("pixel", 1), ("graph-break", 2)])
def test_grid_beyond_recompile_limit_compiles_every_model(model, frame_count, run_json, compile_counter):
    with torch._dynamo.config.patch(recompile_limit=2):
        run_json(f"{OPTIONS} --model {model} --set model.hidden=4,5,6,7")
    assert compile_counter.frame_count >= 4 * frame_count
