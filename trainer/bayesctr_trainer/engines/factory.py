"""Create the engine that runs a training job, locally or on Spark, and its checkpoint store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import platformdirs

from bayesctr_common.errors import BayesctrError, InputError
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_trainer.engines.local import LocalEngine
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.options import ProgressCallback, TrainingOptions
from bayesctr_trainer.pipeline import TrainingResult
from bayesctr_trainer.presets.registry import SPARK_PRESET_NAMES, resolve_preset

# PySpark is an optional dependency.
lazy from bayesctr_trainer.engines.spark.engine import open_spark_engine


class Engine(Protocol):
    """Interface of the local and Spark training engines.

    Attributes:
        dataset: The training data. To exclude the newest archived rows from training, assign
            `dataset.with_archive_end_offset(...)` to `dataset` before calling `fit_model`.
    """

    dataset: Dataset

    def resolve_spec(
        self, spec: str | Path | None, label: str | None, ignore: Sequence[str]
    ) -> ResolvedSpec:
        """Load the feature spec, or infer it from `dataset`.

        Args:
            spec: Name of a built-in spec, path of a TOML file, or None to infer the spec.
            label: Name of the label column, or None to take it from the spec or detect it.
            ignore: Names of columns to exclude from the features.
        """

    def fit_model(
        self, resolved_spec: ResolvedSpec, checkpoints: Checkpoints, progress: ProgressCallback
    ) -> TrainingResult:
        """Read `dataset` and fit the preset's model to it.

        Args:
            resolved_spec: Feature spec, with the contents of its entity tables.
            checkpoints: Store for the job's checkpoints, from which an interrupted job resumes.
            progress: Callback for progress updates.
        """


@contextmanager
def open_engine(
    source: Any,
    read_options: ReadOptions,
    options: TrainingOptions,
    engine_name: str | None,
    spark_master: str | None,
) -> Iterator[Engine]:
    """Yield the engine for a training job.

    If this function starts a Spark session, the session stops when the `with` block ends.

    Args:
        source: Paths, globs or URIs of click logs, or a pandas, Polars, Arrow or Spark table.
        read_options: How rows are filtered and weighted.
        options: Training options.
        engine_name: "local" or "spark". None selects Spark if `source` is a Spark data frame or
            if `spark_master` or `options.tasks` is set, and otherwise the local engine.
        spark_master: Spark master URL, or None for the default.

    Raises:
        InputError: `engine_name` is unknown or conflicts with the other arguments, or Spark is
            required and does not support the preset or `source`.
        BayesctrError: Spark is required and is not installed.
    """
    preset = resolve_preset(options)
    if engine_name not in (None, "local", "spark"):
        raise InputError(f"engine is {engine_name!r}, expected 'local' or 'spark'.")
    source_module = type(source).__module__
    requires_spark = source_module.startswith("pyspark") or spark_master or options.tasks
    if engine_name == "local" and requires_spark:
        raise InputError("--master, --tasks and Spark data frames require --engine spark.")
    if engine_name != "spark" and not requires_spark:
        yield LocalEngine(Dataset(source, read_options), options)
        return

    if not preset.supports_spark:
        raise InputError(
            f"The preset {options.preset} trains on one machine only. Use the local engine, or "
            f"one of the presets {', '.join(SPARK_PRESET_NAMES)}."
        )
    if not (find_spec("pyspark") and find_spec("pandas")):
        raise BayesctrError(
            "The Spark engine needs PySpark and pandas. Install bayesctr with its spark extra: "
            "pip install '.[spark]'"
        )
    if ".connect." in source_module:  # Such as pyspark.sql.connect.dataframe.
        raise InputError(
            "Spark Connect does not support the barrier stage that training needs. "
            "Use a classic SparkSession."
        )
    with open_spark_engine(source, read_options, options, spark_master) as engine:
        yield engine


def open_checkpoints(directory: str | Path | None, interval_seconds: float) -> Checkpoints:
    """Return the checkpoint store for a training job, to be used in a `with` statement.

    Args:
        directory: Directory for the checkpoints, or None for one in the user's cache directory.
        interval_seconds: Minimum time between checkpoints.
    """
    default_directory = platformdirs.user_cache_path("bayesctr") / "checkpoints"
    return Checkpoints(Path(directory or default_directory), interval_seconds)
