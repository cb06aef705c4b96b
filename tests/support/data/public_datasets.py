"""Train on samples of public click logs, whose licenses do not allow redistribution.

The data directory holds those files. The environment variable CLICK_LOGS sets its default path.
"""

import os
from pathlib import Path
from typing import NamedTuple

import bayesctr

DEFAULT_DATA_DIRECTORY = Path(
    os.environ.get("CLICK_LOGS", Path(__file__).parents[4] / "shared" / "data")
)


class PublicDataset(NamedTuple):
    """A train/test split of a public click log, and the limits on the test log-loss of its models.

    Attributes:
        train_files: Paths of the training files, relative to the data directory.
        test_file: Path of the test file, relative to the data directory.
        max_logloss: Highest acceptable test log-loss of the default preset.
        max_ensemble_logloss: Highest acceptable test log-loss of the `best` preset.
    """

    train_files: list[str]
    test_file: str
    max_logloss: float
    max_ensemble_logloss: float

    def get_train_paths(self, data_directory):
        """Return the paths of the training files in `data_directory`."""
        return [data_directory / file_name for file_name in self.train_files]

    def get_test_path(self, data_directory):
        """Return the path of the test file in `data_directory`."""
        return data_directory / self.test_file


PUBLIC_DATASETS = {
    "avazu": PublicDataset(
        train_files=["avazu/train.csv.gz"],
        test_file="avazu/test.csv.gz",
        max_logloss=0.4028,
        max_ensemble_logloss=0.3995,
    ),
    "avazu, nine days later": PublicDataset(
        train_files=["avazu/train.csv.gz", "avazu/test.csv.gz"],
        test_file="avazu/later.csv.gz",
        max_logloss=0.4400,
        max_ensemble_logloss=0.4380,
    ),
    "criteo": PublicDataset(
        train_files=["criteo/train.tsv.gz"],
        test_file="criteo/test.tsv.gz",
        max_logloss=0.4605,
        max_ensemble_logloss=0.4570,
    ),
    "ipinyou": PublicDataset(
        train_files=["ipinyou/train.tsv.gz"],
        test_file="ipinyou/test.tsv.gz",
        max_logloss=0.0525,
        max_ensemble_logloss=0.0521,
    ),
    "frappe": PublicDataset(
        train_files=["frappe/train.libfm.gz"],
        test_file="frappe/test.libfm.gz",
        max_logloss=0.2150,
        max_ensemble_logloss=0.1570,
    ),
}


def train_on_public_dataset(public_dataset, data_directory, **training_options):
    """Return a `bayesctr.Model` that is trained on the training files of a public dataset.

    Args:
        public_dataset: Value of `PUBLIC_DATASETS`.
        data_directory: Directory of the public click logs.
        **training_options: Keyword arguments of `bayesctr.train`.
    """
    train_paths = public_dataset.get_train_paths(data_directory)
    return bayesctr.train(train_paths, progress=False, **training_options)


def measure_test_logloss(public_dataset, data_directory, **training_options):
    """Train on the training files of a public dataset, and return the log-loss on its test file.

    Args:
        public_dataset: Value of `PUBLIC_DATASETS`.
        data_directory: Directory of the public click logs.
        **training_options: Keyword arguments of `bayesctr.train`.
    """
    model = train_on_public_dataset(public_dataset, data_directory, **training_options)
    return model.evaluate(public_dataset.get_test_path(data_directory))["logloss"]
