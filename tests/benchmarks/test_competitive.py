import importlib.util

import pytest

from benchmarks.competitive import main


@pytest.mark.skipif(importlib.util.find_spec("bindsnet") is not None, reason="BindsNET is installed")
def test_it_says_how_to_install_the_peer():
    with pytest.raises(SystemExit, match="pip install --no-deps bindsnet"):
        main(["--neurons", "4"])


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("bindsnet") is None, reason="needs BindsNET")
def test_each_contender_gets_a_row(capsys):
    main(["--neurons", "4", "--rounds", "2"])
    assert [row.split()[1] for row in capsys.readouterr().out.splitlines()[2:-1]] == ["snn", *["BindsNET"] * 4]
