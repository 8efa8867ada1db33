"""The keys under ``data`` that all datasets share."""

from dataclasses import dataclass, fields

from snn.data.augment import Augment
from snn.errors import InputError, check_count, check_range


@dataclass(frozen=True)
class DataSettings:
    root: str = "data"
    batch_size: int = 64
    val_fraction: float | None = None
    split_seed: int = 0
    split_at_random: bool = False
    group: str | None = None
    folds: int | None = None
    fold: int | None = None
    train_limit: int | None = None
    test_limit: int | None = None
    crop_padding: int = 0
    flip: bool = False
    randaugment: int = 0
    randaugment_magnitude: int = 9
    cutout: int = 0
    mixup: float = 0.0
    cutmix: float = 0.0
    time_shift: int = 0
    event_drop: float = 0.0

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_range("val_fraction", self.val_fraction or 0, 0, 0.99)
        if (self.folds is None) != (self.fold is None):
            raise InputError("data.folds and data.fold go together, as in -m data.folds=3 data.fold=0,1,2.")
        if self.folds is not None and self.fold is not None:
            check_range("folds", self.folds, 2, 10_000)
            check_range("fold", self.fold, 0, self.folds - 1)
        for name in ("train_limit", "test_limit"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        self.augment(0)  # It checks its own keys.

    def augment(self, num_classes: int) -> Augment:
        keys = {field.name: getattr(self, field.name) for field in fields(Augment) if field.name != "num_classes"}
        return Augment(**keys, num_classes=num_classes)
