"""Store snapshots of chains by name. A *snapshot* is the state of a chain after one sweep.

A snapshot is taken for each sweep that becomes a draw, and for each checkpoint. Snapshots stay in
memory until a checkpoint is made or their total size exceeds `MAX_BYTES_IN_MEMORY`, and are then
written to disk.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec
import numpy as np

from bayesctr_common.array_types import Float32Array
from bayesctr_trainer.gibbs.draws import Draw
from bayesctr_trainer.gibbs.job_directory import JobDirectory

MAX_BYTES_IN_MEMORY = 256 << 20
"""Total size of the snapshots above which their parameters are written to disk."""


class Hyperparameters(msgspec.Struct, frozen=True):
    """The state of a chain, except for the weights and factors of the levels.

    The attribute names are stored in checkpoints.

    Attributes:
        bias: The global intercept.
        means: Prior mean of a level's weight and of each factor, shape (1 + rank,).
        variances: Prior variance of the weight and of each factor in each block of levels, shape
            (blocks, 1 + rank).
        scales: The prior's scale parameters, from which `variances` is computed, shape
            (blocks, 1 + rank).
        multipliers: The global multiplier and then each block's multiplier in the hyperprior of
            the factors' `scales`. See `priors`.
    """

    bias: float
    means: list[float]
    variances: list[list[float]]
    scales: list[list[float]]
    multipliers: list[float]


class Snapshot(NamedTuple):
    """The state of a chain after one sweep.

    Attributes:
        hyperparameters: The bias and the state of the prior.
        parameters: The weight and the factors of each level id, shape (levels, 1 + rank).
    """

    hyperparameters: Hyperparameters
    parameters: Float32Array


class SnapshotStore:
    """The snapshots of one job. On disk, a snapshot's parameters are in the file `NAME.npy`.

    Args:
        directory: The directory to which the parameters are written.
        hyperparameters: The hyperparameters, by name, of the snapshots already in `directory`.
    """

    def __init__(
        self, directory: JobDirectory, hyperparameters: dict[str, Hyperparameters]
    ) -> None:
        self._directory = directory
        self._hyperparameters = hyperparameters
        self._unwritten_parameters: dict[str, Float32Array] = {}

    def check_capacity(self, required_bytes: int) -> None:
        """Fail before sampling starts if the snapshots will not fit on the disk.

        Args:
            required_bytes: Largest total size of the snapshots that exist at the same time.

        Raises:
            BayesctrError: If `required_bytes` exceeds `MAX_BYTES_IN_MEMORY`, and the job directory
                has too little disk space or is not writable.
        """
        if required_bytes > MAX_BYTES_IN_MEMORY:
            self._directory.check_disk_space(required_bytes)

    def add_snapshot(self, name: str, snapshot: Snapshot) -> None:
        """Store a snapshot, replacing any other of the same name.

        Args:
            name: A name that is valid as a file name.
            snapshot: The snapshot. It is not copied.
        """
        self._hyperparameters[name] = snapshot.hyperparameters
        self._unwritten_parameters[name] = snapshot.parameters
        # All snapshots of a job have the same size.
        if snapshot.parameters.nbytes * len(self._hyperparameters) > MAX_BYTES_IN_MEMORY:
            self._write_parameters()

    def load_snapshot(self, name: str) -> Snapshot:
        """Read a snapshot into memory.

        Args:
            name: The name that was passed to `add_snapshot`.

        Returns:
            The snapshot, with a copy of its parameters.

        Raises:
            BayesctrError: If its file is missing or corrupt.
        """
        return Snapshot(self._hyperparameters[name], self.get_draw(name).load_parameters().copy())

    def get_draw(self, name: str) -> Draw:
        """Return a snapshot as a draw, without reading its parameters.

        Args:
            name: The name that was passed to `add_snapshot`.

        Returns:
            A draw that may refer to a file of the job directory.
        """
        hyperparameters = self._hyperparameters[name]
        path = self._directory.path / f"{name}.npy"
        return Draw(
            bias=hyperparameters.bias,
            prior_means=np.array(hyperparameters.means),
            prior_variances=np.array(hyperparameters.variances),
            parameter_source=self._unwritten_parameters.get(name, path),
        )

    def persist_snapshots(self, names: Collection[str]) -> dict[str, Hyperparameters]:
        """Write the parameters of the snapshots in `names` to disk, and remove all other snapshots.

        The files of removed snapshots remain until `delete_unused_files` is called.

        Args:
            names: Names of the snapshots to retain.

        Returns:
            Their hyperparameters by name, from which the constructor can reopen the store.
        """
        self._hyperparameters = {name: self._hyperparameters[name] for name in names}
        self._unwritten_parameters = {
            name: parameters
            for name, parameters in self._unwritten_parameters.items()
            if name in names
        }
        self._write_parameters()
        return self._hyperparameters

    def delete_unused_files(self) -> None:
        """Delete the parameter files that belong to no snapshot of the store."""
        for path in self._directory.path.glob("*.npy"):
            if path.stem not in self._hyperparameters:
                path.unlink()

    def _write_parameters(self) -> None:
        while self._unwritten_parameters:
            name, parameters = self._unwritten_parameters.popitem()
            with self._directory.write_file(f"{name}.npy") as file:
                np.save(file, parameters)
