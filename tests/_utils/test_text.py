from pathlib import Path
from unicodedata import normalize

import pytest

from rslossbench._utils.text import find_stored_path, normalize_option_value

COMPOSED, DECOMPOSED = (normalize(form, "forêt") for form in ("NFC", "NFD"))


@pytest.mark.parametrize(("stored", "typed"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
def test_find_stored_path_in_other_form_returns_existing_components(stored, typed):
    Path(stored, "a", stored).mkdir(parents=True)
    assert find_stored_path(Path(typed, "a", typed)).is_dir()
    assert find_stored_path(Path(typed, "missing", typed).absolute()).parent.parent.is_dir()


def test_normalize_option_value_changes_names_and_keeps_paths():
    Path(f"{DECOMPOSED}.pt").touch()
    paths = [f"{DECOMPOSED}.pt", f"{DECOMPOSED}/new"]
    assert normalize_option_value({DECOMPOSED: [f"\ufeff{DECOMPOSED}", 1, *paths]}) == {COMPOSED: [COMPOSED, 1, *paths]}
