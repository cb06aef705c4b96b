"""Train in the current process, without Spark."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec, resolve_spec
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.options import ProgressCallback, TrainingOptions
from bayesctr_trainer.pipeline import TrainingResult, fit_model


@dataclass
class LocalEngine:
    """The training engine in which one process holds all rows.

    Attributes:
        dataset: The training data. If `options.threads` is set, it is the reader thread count.
        options: The training options.
    """

    dataset: Dataset
    options: TrainingOptions

    def __post_init__(self) -> None:
        self.dataset = self.dataset.with_thread_count(self.options.threads)

    def resolve_spec(
        self, spec: str | Path | None, label: str | None, ignore: Sequence[str]
    ) -> ResolvedSpec:
        """Load a feature spec, or infer one from a sample of the dataset.

        Args:
            spec: Path of a spec file or name of a built-in spec, or None to infer the spec.
            label: Name of the label column, or None to take it from the spec or detect it.
            ignore: Names of the columns to exclude.

        Returns:
            The spec to pass to `fit_model`.
        """
        return resolve_spec(self.dataset, spec, label, ignore)

    def fit_model(
        self, resolved_spec: ResolvedSpec, checkpoints: Checkpoints, progress: ProgressCallback
    ) -> TrainingResult:
        """Run the training pipeline on the dataset.

        Args:
            resolved_spec: The fields to train on.
            checkpoints: Checkpoint store, which must stay open until the result's `build_model`
                method returns.
            progress: Receives the progress of each stage.

        Returns:
            The result, whose `build_model` method creates the model.
        """
        result = fit_model(
            self.dataset, resolved_spec, self.options, Communicator(), checkpoints, progress
        )
        assert result is not None  # `fit_model` returns None only on a Spark task.
        return result
