"""``python -m pytest -p tests.standin.plugin -m gpu`` runs the GPU tests on the stand-in, or skips them."""

import pytest

from tests.standin.card import Card
from tests.standin.library import Unavailable
from tests.standin.runtime import install

try:  # at import, since conftest.py imports snn
    _card, _reason = install(), ""
except Unavailable as error:
    _reason = str(error)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if _reason and item.get_closest_marker("gpu"):
        pytest.skip(_reason)


@pytest.fixture
def card() -> Card:
    """The stand-in's counts, from the start of this test."""
    _card.clear()
    return _card
