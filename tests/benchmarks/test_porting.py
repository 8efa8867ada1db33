import pytest


@pytest.mark.slow
def test_each_librarys_model_gets_a_row(capsys):
    for peer in ("spikingjelly", "snntorch"):
        pytest.importorskip(peer)
    from benchmarks.porting import main

    main(["--models", "CIFAR10Net", "snntorch-dense", "--batch", "2", "--rounds", "2"])
    assert [row.split()[1] for row in capsys.readouterr().out.splitlines()[2:]] == ["CIFAR10Net", "snntorch-dense"]
