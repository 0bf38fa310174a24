"""Each edit of a notebook that can change a result must change the hash, and nothing else should."""

import sys
from pathlib import Path

import pytest

from rslossbench.datasets.strict_hash import hash_object_strictly
from rslossbench.errors import UserError

NOTEBOOK = """
import abc, dataclasses, enum, functools, math, threading
import numpy as np
import torch
import notebook_settings

GAIN, LOCK, gamma = 2, threading.Lock(), "an unrelated variable"

class Mode(enum.Enum):
    SOFT = 11

@dataclasses.dataclass
class Options:
    margin: float = 0.12

class Base(torch.nn.Module, abc.ABC):
    offset = 13

    @staticmethod
    def shift(value):
        return value + 14

    @functools.cached_property
    def floor(self):
        return 15

@functools.cache
def get_scale(base=16, *, power=17):
    return math.log(base) ** power

def make_clip(limit):
    return lambda value: value.clamp(max=limit)

def mix(value, first, second):
    return value * first + second

def read_late():
    from notebook_late import VALUE
    return VALUE

mix.strength = 18

class Loss(Base):
    def __init__(self, gamma):
        super().__init__()
        self.gamma, self.clip, self.options, self.mode = gamma, make_clip(19), Options(), Mode.SOFT
        self.weight = torch.nn.Parameter(torch.tensor([20.0]), requires_grad=True)
        self.table, self.settings, self.path = np.array([21]), notebook_settings, "weights.csv"
        self.activation, self.names = torch.sigmoid, {"red", "green", "blue"}

    @torch.autocast("cpu", enabled=False)
    def forward(self, logits, labels):
        with LOCK:
            return functools.partial(mix, first=22, second=0)(logits) * GAIN * get_scale() * self.gamma * read_late()

loss = Loss(23)
"""
FILES = {"notebook_settings.py": "RATE = 24", "notebook_late.py": "VALUE = 25", "weights.csv": "26"}


@pytest.fixture
def hash_notebook(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def execute(old="", new=""):
        for name, text in FILES.items():
            Path(name).write_text(text.replace(old, new))
            sys.modules.pop(Path(name).stem, None)
        namespace = {"__name__": "__main__"}
        exec(NOTEBOOK.replace(old, new), namespace)
        return hash_object_strictly(namespace["loss"])

    return execute


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in range(11, 27)),
        ("GAIN, LOCK, gamma = 2", "GAIN, LOCK, gamma = 3"),
        ("* GAIN", "/ GAIN"),
        ("torch.sigmoid", "torch.tanh"),
        ("import abc, dataclasses, enum, functools, math,", "import abc, dataclasses, enum, functools, cmath as math,"),
        ("requires_grad=True", "requires_grad=False"),
        ("enabled=False", "enabled=True"),
        ("first, second):\n    return value * first + second", "second, first):\n    return value * second + first"),
    ],
)
def test_hash_object_strictly_changes_with_edit(old, new, hash_notebook):
    assert hash_notebook(old, new) != hash_notebook()


@pytest.mark.parametrize(("old", "new"), [("an unrelated variable", "another value"), ("\nclass", "\n# Moved.\nclass")])
def test_hash_object_strictly_ignores_unrelated_edit(old, new, hash_notebook):
    assert hash_notebook(old, new) == hash_notebook()


def hash_cell(code):
    namespace = {"__name__": "__main__"}
    exec(code, namespace)
    return hash_object_strictly(namespace["loss"])


def test_hash_object_strictly_covers_pydantic_default():
    code = "import pydantic\nclass Options(pydantic.BaseModel): gamma: int = {}\nloss = lambda: Options().gamma"
    assert hash_cell(code.format(1)) == hash_cell(code.format(1)) != hash_cell(code.format(2))


def test_hash_object_strictly_ignores_redefinition_of_autograd_function():
    code = "import torch\nclass loss(torch.autograd.Function): gamma = {}"
    assert hash_cell(code.format(1)) == hash_cell(code.format(1)) != hash_cell(code.format(2))


@pytest.mark.parametrize("path", ["DIRECTORY / 'weights.csv'", "f'{DIRECTORY}/weights.csv'"])
def test_hash_object_strictly_covers_file_with_joined_path(path):
    code = f"import pathlib\nDIRECTORY = pathlib.Path('tables')\nloss = lambda: open({path})"
    Path("tables").mkdir()
    Path("tables/weights.csv").write_text("1")
    before = hash_cell(code)
    Path("tables/weights.csv").write_text("2")
    assert before != hash_cell(code)


def test_hash_object_strictly_covers_class_without_module():
    namespaces = [{}, {}]
    for factor, namespace in enumerate(namespaces):
        exec(f"class Loss:\n    def __call__(self, value): return {factor} * value", namespace)
    assert len({hash_object_strictly(namespace["Loss"]()) for namespace in namespaces}) == 2


@pytest.mark.parametrize("value", [(number for number in ()), lambda name: globals()[name]])
def test_hash_object_strictly_rejects_hidden_state(value):
    with pytest.raises(UserError, match=r"generator|globals"):
        hash_object_strictly(value)
