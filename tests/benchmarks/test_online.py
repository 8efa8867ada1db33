"""The benchmark of one step. No test looks at a time."""

import pytest

from benchmarks import online


@pytest.mark.slow
def test_the_contenders_agree_and_fire(capsys):
    pytest.importorskip("onnxscript")
    online.main(["--rounds", "2"])
    *table, rates = capsys.readouterr().out.splitlines()
    assert [row.split(" | ")[0] for row in table[2:]] == ["| `snn.Native`", "| ONNX Runtime", "| A plain PyTorch loop"]
    assert all(5 < float(rate.rstrip("%,")) < 30 for rate in rates.split()[2:])
