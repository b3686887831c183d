"""The chaos trial's breaks patch methods that exist."""

import pkgutil

import pytest

from chaos import breaks


@pytest.mark.parametrize("name", breaks.ALL)
def test_what_a_break_patches_is_still_there(name):
    chosen = breaks.ALL[name]
    assert chosen.method in vars(pkgutil.resolve_name(chosen.owner))
