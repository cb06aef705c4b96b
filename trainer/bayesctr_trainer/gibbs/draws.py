"""Define a draw: one set of model parameters, sampled from the posterior."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array
from bayesctr_common.errors import BayesctrError


class Draw(NamedTuple):
    """The parameters after one sweep of a chain, or a point estimate.

    Each level has 1 + rank parameters: its weight, followed by its factors.

    Attributes:
        bias: The global intercept.
        prior_means: Prior mean of a level's parameters, shape (1 + rank,).
        prior_variances: Prior variance of a level's parameters, shape (blocks, 1 + rank). A block
            is a set of levels of one field that share a prior. The distribution of an unseen
            value's parameters is derived from `prior_means` and `prior_variances`.
        parameter_source: The parameters by level id, shape (levels, 1 + rank), or the path of a
            `.npy` file that holds them. Files are used after a checkpoint, and if the draws exceed
            `snapshots.MAX_BYTES_IN_MEMORY`.
    """

    bias: float
    prior_means: Float64Array
    prior_variances: Float64Array
    parameter_source: Float32Array | Path

    def load_parameters(self) -> Float32Array:
        """Return the parameters, memory-mapped if they are in a file. Do not modify the array.

        Raises:
            BayesctrError: If the file is missing or corrupt.
        """
        source = self.parameter_source
        if not isinstance(source, Path):
            return source
        try:
            return np.asarray(np.load(source, mmap_mode="r"))
        except (OSError, ValueError, EOFError) as error:
            raise BayesctrError(
                f"A checkpoint is corrupt: {error}. Delete {source.parent}, and train again."
            ) from error
