"""Train a model, then optionally save and publish it.

`run_training` is the workflow behind `bayesctr train`, `bayesctr retrain`, `bayesctr demo` and the
Python API's `train`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from bayesctr import defaults
from bayesctr.listeners import WorkflowListener
from bayesctr_common.errors import BayesctrError, ModelRejectedError
from bayesctr_common.files import check_output_path
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_featurestore.spec_inference.entity_tables import TableSource, add_entity_tables
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_model.model import Model
from bayesctr_model.serialization import save_model, serialize_model
from bayesctr_trainer.engines.factory import Engine, open_checkpoints, open_engine
from bayesctr_trainer.options import TrainingOptions
from bayesctr_trainer.presets.registry import resolve_preset

# These imports are lazy, so that training without publishing does not import the Redis client.
lazy from bayesctr.workflows.publishing import Publisher
lazy from bayesctr_featurestore.online_store.entity_tables import merge_entity_updates
lazy from bayesctr_featurestore.online_store.model_registry import compute_sha256
lazy from bayesctr_trainer.evaluation.validation_gate import find_training_end_offset

_CHECKSUM_PREFIX_LENGTH = 8
"""Number of SHA-256 hex digits in the file name of a model that could not be published."""


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Inputs of one training run.

    Attributes:
        source: Paths, globs or URIs of click logs, or a pandas, Polars, Arrow or Spark table.
        options: Preset, hyperparameters and resource limits.
        read_options: How rows are filtered and weighted.
        spec: Name of a built-in spec, path of a TOML file, or None to infer the spec. A
            `ResolvedSpec` is used unchanged: `label`, `ignore` and `tables` do not apply to it.
        label: Name of the label column, or None to take it from the spec or detect it.
        ignore: Names of columns to exclude from the features.
        tables: Entity tables to join, as (key column, path or data frame) pairs. A key column of
            None is detected from the table's columns.
        engine_name: "local" or "spark". None means "spark" if `source` is a Spark data frame or if
            `spark_master` or `options.tasks` is set, and otherwise "local".
        spark_master: Spark master URL, or None for the default.
        checkpoint_directory: Directory for checkpoints, or None for the user's cache directory.
        checkpoint_seconds: Minimum interval between checkpoints.
        output_path: File to save the model to, or None to save no file.
    """

    source: Any
    options: TrainingOptions
    read_options: ReadOptions = field(default_factory=ReadOptions)
    spec: str | Path | ResolvedSpec | None = None
    label: str | None = None
    ignore: Sequence[str] = ()
    tables: Sequence[TableSource] = ()
    engine_name: str | None = None
    spark_master: str | None = None
    checkpoint_directory: str | Path | None = None
    checkpoint_seconds: float = defaults.CHECKPOINT_SECONDS
    output_path: Path | None = None

    def __post_init__(self) -> None:
        # Reject options that conflict with the preset before Redis or Spark is started.
        resolve_preset(self.options)


class RetrainingStatus(Enum):
    """Whether `run_retraining` published a model, or why it trained none."""

    PUBLISHED = auto()
    NO_LIVE_MODEL = auto()
    TOO_FEW_NEW_ROWS = auto()


class RetrainingResult(NamedTuple):
    """Outcome of `run_retraining`.

    Attributes:
        status: Whether a model was published, or why none was trained.
        baseline_version: Version that was live at the start, or None if there was none.
    """

    status: RetrainingStatus
    baseline_version: int | None


def run_training(
    config: TrainingConfig, listener: WorkflowListener, publisher: Publisher | None = None
) -> Model:
    """Resolve the spec, train a model, and optionally save and publish it.

    Args:
        config: Data, features and options to train with. The model is saved only if
            `config.output_path` is set.
        listener: Receives an event after each step.
        publisher: Publishes the trained model. If None, the model is not published.

    Returns:
        The trained model.

    Raises:
        InputError: The data, the spec, an option or the output path is invalid.
        ModelRejectedError: The validation gate rejected the model.
        BayesctrError: Training or publishing failed. A model that could not be published is saved
            to a file, which the message names.
    """
    with open_engine(
        config.source, config.read_options, config.options, config.engine_name, config.spark_master
    ) as engine:
        if config.output_path:
            check_output_path(config.output_path, engine.dataset.local_paths, "--out")
        resolved_spec = _resolve_spec(engine, config)
        listener.on_spec_resolved(resolved_spec)
        if publisher:
            _hold_out_validation_rows(engine, publisher, listener)

        # The checkpoints are deleted when this block exits without an exception. Saving and
        # publishing are inside the block, so that training can resume if either fails.
        with open_checkpoints(
            config.checkpoint_directory, config.checkpoint_seconds
        ) as checkpoints:
            with listener.track_progress() as progress:
                model = engine.fit_model(resolved_spec, checkpoints, progress).build_model()
            listener.on_model_trained(model, checkpoints.resumed_sweep_count)
            if config.output_path:
                save_model(model, config.output_path)
                listener.on_model_saved(config.output_path)
            if publisher:
                _publish_or_save(publisher, model, config.output_path)
    return model


def run_retraining(
    config: TrainingConfig, listener: WorkflowListener, publisher: Publisher
) -> RetrainingResult:
    """Train a replacement for the live model on the archive, and publish it.

    Retraining usually runs as a scheduled job, so two conditions skip it instead of raising an
    error: there is no live model, or the archive has too few new rows for both training and the
    validation gate. With `publisher.force`, any archived rows are enough.

    Args:
        config: Options to train with. `config.source` lists the paths of click logs to train on in
            addition to the archive. The spec, entity tables, preset, rank and `paper_a` are taken
            from the live model instead, as is the draw count unless that model is a point estimate.
        listener: Receives an event after each step.
        publisher: Provides the live model and the archive, and publishes the new model.

    Raises:
        ModelRejectedError: The validation gate rejected the new model.
    """
    baseline = publisher.load_live_model()
    if baseline is None:
        return RetrainingResult(RetrainingStatus.NO_LIVE_MODEL, baseline_version=None)
    archive = publisher.archive
    # `end_offset` is the last join offset to train on, or None if the archive has too few rows to
    # split between training and validation. `capped_watermark` is the end of the live model's
    # training data. Both are times in microseconds since 1970.
    end_offset = find_training_end_offset(archive, baseline, config.read_options.since)
    has_enough_new_rows = (end_offset or 0) > baseline.capped_watermark
    if not (has_enough_new_rows or (publisher.force and archive.list_files())):
        return RetrainingResult(RetrainingStatus.TOO_FEW_NEW_ROWS, baseline.version)

    live_model = baseline.model
    tables = merge_entity_updates(publisher.registry.store, live_model.plan, live_model.tables)
    config = replace(
        config,
        source=[archive.uri, *config.source],
        spec=ResolvedSpec(spec=live_model.spec, excluded_columns={}, table_records=tables),
        options=_inherit_model_options(config.options, live_model),
    )
    run_training(config, listener, publisher)
    return RetrainingResult(RetrainingStatus.PUBLISHED, baseline.version)


def _resolve_spec(engine: Engine, config: TrainingConfig) -> ResolvedSpec:
    """Load or infer the spec and read its entity tables, unless `config` has a resolved one."""
    if isinstance(config.spec, ResolvedSpec):
        return config.spec
    resolved_spec = engine.resolve_spec(config.spec, config.label, config.ignore)
    return add_entity_tables(resolved_spec, config.tables, engine.dataset)


def _hold_out_validation_rows(
    engine: Engine, publisher: Publisher, listener: WorkflowListener
) -> None:
    """Remove the newest archived rows from `engine.dataset` if the validation gate needs them."""
    end_offset = publisher.find_training_end_offset(engine.dataset)
    if end_offset is not None:
        engine.dataset = engine.dataset.with_archive_end_offset(end_offset)
        listener.on_rows_held_out(engine.dataset.last_archive_offset or 0)


def _inherit_model_options(options: TrainingOptions, model: Model) -> TrainingOptions:
    """Return `options` with the preset, rank, `paper_a` and draw count of `model`.

    If `model` is a point estimate, `options.draws` is unchanged.
    """
    return replace(
        options,
        preset=model.training.preset,
        rank=model.training.rank,
        paper_a=model.training.paper_a,
        draws=model.posterior.draw_count if model.has_posterior else options.draws,
    )


def _publish_or_save(publisher: Publisher, model: Model, saved_path: Path | None) -> None:
    """Publish `model`, and ensure that it is stored if publishing fails.

    Args:
        publisher: Publishes the model.
        model: The trained model.
        saved_path: File to which `model` was already saved, or None if there is none.

    Raises:
        ModelRejectedError: The validation gate rejected `model`.
        BayesctrError: Publishing failed for another reason. The message names `saved_path`, or a
            new model file in the working directory if `saved_path` is None.
    """
    model_bytes = serialize_model(model)
    try:
        publisher.publish_model(model, model_bytes)
    except ModelRejectedError:
        raise  # No file is needed, because the registry stores rejected versions too.
    except BayesctrError as error:
        if saved_path is None:
            checksum_prefix = compute_sha256(model_bytes)[:_CHECKSUM_PREFIX_LENGTH]
            saved_path = Path(f"unpublished-{checksum_prefix}.safetensors")
            save_model(model, saved_path)
        raise BayesctrError(
            f"{error} The model was saved. To retry, run `bayesctr publish {saved_path}`."
        ) from error
