"""The keys under ``data`` that all datasets share."""

from dataclasses import dataclass

from snn.data.augment import AugmentKeys
from snn.errors import InputError, check_count, check_range


@dataclass(frozen=True)
class DataSettings(AugmentKeys):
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
        super().__post_init__()
