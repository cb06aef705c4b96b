"""Define the settings and write the input files for the comparisons of log-loss with myFM."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec.schema import Spec
from bayesctr_featurestore.spec_inference.resolver import resolve_spec
from benchmarks.common.design_matrix import build_design_matrix
from tests.support.data.datasets import encode_training_data

MYFM_RANK = 8
MYFM_PRIORS = ("default", "per_field")
"""The priors with which myFM runs. The benchmarks report the lower of the two test log-losses.

"default" is myFM's default prior. "per_field" has a separate prior variance for each field, like
bayesctr's prior.
"""


class MyfmInputs(NamedTuple):
    """A train/test split that has been exported for myFM.

    Attributes:
        spec: Spec that bayesctr infers from the training rows.
        train_path: Design matrix file of the training rows.
        test_path: Design matrix file of the test rows.
        test_clicks: Boolean label of each test row.
    """

    spec: Spec
    train_path: Path
    test_path: Path
    test_clicks: np.ndarray


def write_myfm_inputs(train_source, test_source, output_directory):
    """Encode a train/test split with the inferred spec, and return its `MyfmInputs`.

    Args:
        train_source: Training rows, as a DataFrame or as paths.
        test_source: Test rows, as a DataFrame or as paths.
        output_directory: Directory for the two design matrix files.
    """
    train_dataset = Dataset(train_source)
    resolved_spec = resolve_spec(train_dataset, spec=None, label=None, ignore=[])
    spec = resolved_spec.spec
    level_metadata = encode_training_data(train_dataset, resolved_spec).level_metadata
    train_path = output_directory / "train.npz"
    build_design_matrix(train_dataset, spec, level_metadata).save(train_path)
    test_path = output_directory / "test.npz"
    test_matrix = build_design_matrix(Dataset(test_source), spec, level_metadata)
    test_matrix.save(test_path)
    return MyfmInputs(spec, train_path, test_path, test_matrix.clicks)
