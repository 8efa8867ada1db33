"""The data that a config names."""

import logging

from snn.config.schema import Config
from snn.data import Dataset, Preprocess, Split, make_splits, read_from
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
    if dataset.train.sequence and config.encoder.name != "direct" and not isinstance(config.encoder.build(), Stateful):
        raise InputError(
            f"encoder={config.encoder.name} turns a static input into a sequence, but data={config.dataset.name} "
            "holds sequences already. Give encoder=direct or encoder=delta."
        )
    train, val, test = make_splits(dataset, data)
    if (kept := len(test.labels.unique())) < (classes := len(dataset.test.labels.unique())):
        _log.warning("data.test_limit keeps the first samples, which hold %d of %d classes.", kept, classes)
    return dataset, train, val, test
