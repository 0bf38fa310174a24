from dataclasses import replace

import numpy as np
import pytest

from rslossbench import Dataset, Source, UserError

from helpers import CLASSES, FULL_LABELS, make_separable_scene


@pytest.mark.parametrize(
    ("classes", "changes", "message"),
    [
        (CLASSES, {"labels": {0: "raod"}}, "Did you mean 'road'"),
        (CLASSES, {"split": "validation"}, "Unknown split"),
        (CLASSES, {"weight": 0}, "above 0"),
        (CLASSES, {"scenes": []}, "no scenes"),
        ([*CLASSES, "road"], {}, "listed twice"),
        (list(map(str, range(300))), {}, "2 to 254 classes"),
    ],
)
def test_dataset_rejects_invalid_fields(classes, changes, message):
    source = Source("a", "train", [make_separable_scene("a", np.random.default_rng(0))], FULL_LABELS)
    with pytest.raises(UserError, match=message):
        Dataset(classes, [replace(source, **changes)])
