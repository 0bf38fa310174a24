import pytest

from rslossbench import UserError

from helpers import load_single_scene


def get_load_error(source, **options):
    """Return the message of the `UserError` that loading a source with one scene must raise."""
    with pytest.raises(UserError) as error_info:
        load_single_scene(source, **options)
    return str(error_info.value)
