import logging

import pytest
import torch

from snn import hardware


@pytest.mark.parametrize(
    ("capability", "name", "chosen", "level", "cure"),
    [
        ((7, 5), "auto", "fp32", "INFO", "precision=fp16"),
        ((7, 5), "bf16", "bf16", "WARNING", "precision=fp16"),
        ((7, 5), "fp16", "fp16", None, None),
        ((7, 5), "fp32", "fp32", None, None),
        ((6, 1), "auto", "fp32", None, None),
        ((6, 1), "bf16", "bf16", "WARNING", "precision=fp32"),
        ((8, 0), "auto", "bf16", None, None),
        ((8, 0), "bf16", "bf16", None, None),
    ],
)
def test_a_card_without_bf16_is_told_what_to_use(monkeypatch, caplog, capability, name, chosen, level, cure):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla")
    with caplog.at_level(logging.INFO, "snn"):
        assert hardware.precision_again({}, name, torch.device("cuda", 0)) == chosen
    said = [(record.levelname, cure in record.message, "Tesla" in record.message) for record in caplog.records]
    assert said == ([(level, True, True)] if level else [])
