"""Define the training options that all engines and presets take."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesctr_common.errors import InputError
from bayesctr_model.posterior import MAX_DRAWS, MAX_RANK

ProgressCallback = Callable[[str, int, int | None], None]
"""Called with a stage name such as "rows" or "sweeps", the completed count, and the total count.

The total count is None if it is not known in advance.
"""

DEFAULT_RANK = 8
DEFAULT_FFM_RANK = 4
DEFAULT_PAPER_A = 300.0
"""Default of `TrainingOptions.paper_a`."""

_INTEGER_RANGES = {
    "rank": (0, MAX_RANK),
    "sweeps": (1, 10**9),
    "draws": (2, MAX_DRAWS),
    "seed": (0, 2**63 - 1),
    "threads": (1, 1024),
    "tasks": (1, 1024),
}
"""The inclusive (minimum, maximum) of each integer option."""
_OPTIONAL_INTEGER_NAMES = ("rank", "sweeps", "threads", "tasks")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options of one training job, named as in `bayesctr.train`.

    The constructor checks the range of each number except `through`.
    `presets.registry.resolve_preset` checks `preset` and the options that depend on it.

    Attributes:
        rank: Number of factors per level, or None for the preset's default.
        sweeps: Number of Gibbs sweeps or training passes, or None to choose it automatically.
        draws: Number of posterior draws to store in the model. There are fewer if `sweeps` is too
            low, and a preset that gives a point estimate stores one.
        seed: Seed of all random numbers.
        prune: Log-loss that pruning may add, as a fraction of the log-loss of predicting the mean
            click rate. 0 disables pruning.
        threads: Threads per process, or None for one per usable CPU (on Spark, per CPU of a task).
        tasks: Number of Spark tasks, or None for as many as the cluster can run at once.
        memory_gb: Memory limit per process in GB, or None to use the available memory.
        through: The time that the model records as the end of its training data, in microseconds
            since the Unix epoch, or None for the dataset's latest timestamp.
        preset: Name of the model type to train.
        paper_a: For the preset sfm-paper, the mean of the inverse Gaussian hyperprior (`a` in Pan
            et al.), or None for `DEFAULT_PAPER_A`.

    Raises:
        InputError: If a number is out of range.
    """

    rank: int | None
    sweeps: int | None
    draws: int
    seed: int
    prune: float
    threads: int | None = None
    tasks: int | None = None
    memory_gb: float | None = None
    through: int | None = None
    preset: str = "sfm"
    paper_a: float | None = None

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL_INTEGER_NAMES:
                continue
            if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
                raise InputError(
                    f"{name} is {value!r}, expected an integer from {minimum} to {maximum:,}."
                )
        if self.paper_a is not None and not 1e-6 <= self.paper_a <= 1e9:
            raise InputError(f"paper_a is {self.paper_a!r}, expected a number from 1e-6 to 1e9.")
        if not 0 <= self.prune <= 1:
            raise InputError(f"prune is {self.prune!r}, expected a fraction from 0 to 1.")
        if self.memory_gb is not None and not self.memory_gb > 0:
            raise InputError(f"memory_gb is {self.memory_gb!r}, expected a positive number.")
