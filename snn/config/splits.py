"""The data that a config names."""

import logging

from snn.config.building import build_task
from snn.config.schema import Config
from snn.data import read_from
from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.images import with_image_shape
from snn.data.splits import make_splits
from snn.errors import InputError
from snn.layers.state import Stateful

_log = logging.getLogger(__name__)


def load_splits(config: Config, trained: Preprocess | None = None) -> tuple[Dataset, Split, Split | None, Split]:
    """The dataset, with its training, validation and test splits. A ``trained`` model gets them as it has seen them."""
    data = config.data
    dataset = read_from(
        data.root, lambda root: config.dataset.build(root=root, timesteps=config.timesteps), config.timesteps
    )
    if trained is not None and dataset.reread is not None:
        dataset = dataset.reread(trained)
    if config.image_shape is not None:
        dataset = with_image_shape(dataset, config.image_shape)
    if dataset.train.sequence and config.encoder.name != "direct" and not isinstance(config.encoder.build(), Stateful):
        raise InputError(
            f"encoder={config.encoder.name} turns a static input into a sequence, but data={config.dataset.name} "
            "holds sequences already. Give encoder=direct or encoder=delta."
        )
    try:
        dataset = build_task(config).read(dataset)
    except InputError as error:
        where = f"data.root={data.root}" if config.has_own_data else f"data={config.dataset.name}"
        raise InputError(f"In {where}: {error}") from None
    train, val, test = make_splits(dataset, data)
    if (data.mixup or data.cutmix) and (train.labels.dim() > 1 or train.lengths is not None):
        raise InputError(
            "data.mixup and data.cutmix need one class for each sample, and samples of one length. Give 0 for both."
        )
    if train.each_step:
        _check_targets({"training": train, "validation": val, "test": test})
    if test.labels.dim() == 1 and (kept := len(test.labels.unique())) < (classes := len(dataset.test.labels.unique())):
        _log.warning("data.test_limit keeps the first samples, which hold %d of %d classes.", kept, classes)
    return dataset, train, val, test


def _check_targets(splits: dict[str, Split | None]) -> None:
    for name, split in splits.items():
        if (
            split is not None
            and not (split.labels.isfinite() if split.labels.is_floating_point() else split.labels >= 0).any()
        ):
            raise InputError(
                f"No step of the {len(split):,} {name} sequences has a target. Give another data.split_seed, or choose "
                "more with data.val_fraction, data.train_limit or data.test_limit."
            )
