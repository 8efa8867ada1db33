import pytest


def with_slow(cases, *slow):
    """The cases of a parametrised test, with those in ``slow`` marked so."""
    assert set(slow) <= set(cases)
    return [pytest.param(case, marks=pytest.mark.slow) if case in slow else case for case in cases]
