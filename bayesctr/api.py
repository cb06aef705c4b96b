"""The public Python API for training, evaluating and using models.

Invalid input raises `bayesctr.InputError`, a `ValueError` that names the cause and the fix.
"""

import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

lazy import msgspec
lazy import polars as pl

from bayesctr import defaults
lazy from bayesctr.listeners import ConsoleListener, WorkflowListener
lazy from bayesctr.workflows.evaluation import load_predictor, run_evaluation
lazy from bayesctr.workflows.inspection import summarize_importance
lazy from bayesctr.workflows.training import TrainingConfig, run_training
lazy from bayesctr_common.errors import InputError
lazy from bayesctr_featurestore.batches.labels import ReadOptions
lazy from bayesctr_featurestore.datasets.dataset import Dataset
lazy from bayesctr_featurestore.encoding.json_flattener import serialize_request
lazy from bayesctr_featurestore.encoding.timestamp_parser import parse_time
lazy from bayesctr_model.model import Model as InternalModel
lazy from bayesctr_model.serialization import load_model, save_model
lazy from bayesctr_trainer.batch_prediction import predict_dataset, to_prediction_frame
lazy from bayesctr_trainer.evaluation.predictors import Predictor
lazy from bayesctr_trainer.options import TrainingOptions


class Model:
    """A trained click-through rate model. Get one from `train` or `load`."""

    def __init__(self, model: InternalModel) -> None:
        """Wrap an internal model. Call `train` or `load` instead of this constructor.

        Args:
            model: The internal model, which is not part of the public API.
        """
        self._model = model

    def __repr__(self) -> str:
        field_count = len(self._model.spec.fields)
        return f"<bayesctr.Model: {field_count} fields, {self._model.level_count:,} levels>"

    @property
    def spec(self) -> str:
        """The feature spec as TOML. Save it to a file to edit it and pass it to `train`."""
        return self._model.spec.to_toml()

    @property
    def training(self) -> dict[str, Any]:
        """A summary of the training run.

        Keys:
            rows, clicks: Numbers of impressions and clicks in the training data.
            sampled_rows: Number of impressions that the model was fitted to. It is less than `rows`
                if clicks were so rare that training downsampled the non-clicks.
            skipped_rows: Number of invalid rows that `skip_bad_rows` skipped.
            preset, rank, paper_a, seed, negative_rate: The arguments of `train`. `rank` and
                `paper_a` are None if the preset's defaults were used.
            chains: Number of Markov chains, or 0 if the preset has no chain diagnostics.
            sweeps: Number of sweeps (Gibbs iterations) in each chain, including warm-up. For a
                point estimate, the number of training iterations.
            warm_up: Number of initial sweeps that were discarded as warm-up.
            r_hat: Split R-hat convergence diagnostic, or None if there were too few sweeps or
                `chains` is 0.
            settled: Whether `r_hat` indicates that the sampler converged. False if `chains` is 0.
            trace: Training loss at each sweep, averaged over the chains.
            pruned_levels: Number of levels (distinct values of fields) that pruning removed.
            choices: Descriptions of the settings that the preset chose automatically.
            through: End of the training data in microseconds since 1970, or None if unknown.
            archived_through: Time at which the online learner labeled the last training row from
                its feedback archive, in microseconds since 1970. None if no archive was read.
        """
        summary = self._model.training
        # `structs.asdict` would use the attribute names as keys, not the encoded names.
        return {
            field.encode_name: getattr(summary, field.name)
            for field in msgspec.structs.fields(summary)
        }

    def predict(self, data: Any) -> Any:
        """Predict the click rate of each row, with its uncertainty.

        Args:
            data: Rows to predict, which need no label: a pandas or Polars data frame, an Arrow
                table, one or more paths, globs or URIs, or a list of dicts like the `candidates`
                of a `/predict` request.

        Returns:
            A table with one row for each input row, in order. For a pandas data frame it is a
            pandas data frame with the same index, for an Arrow table an Arrow table, and otherwise
            a Polars data frame. The columns `ctr` and `std` are the posterior mean and standard
            deviation of the click probability, and `low` and `high` bound its 90% credible
            interval. `std`, `low` and `high` are null if the model is a point estimate.

        Raises:
            InputError: `data` cannot be read, lacks a required column or has an invalid value.
        """
        if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
            request_json = serialize_request(context={}, candidates=data)
            prediction_columns, _ignored_fields = self._model.predict_json(
                request_json, max_rows=len(data)
            )
            predictions = to_prediction_frame(prediction_columns)
        else:
            predictions = pl.concat(predict_dataset(self._model, Dataset(data)))
        predictions = predictions.cast(pl.Float64)

        input_library = type(data).__module__.partition(".")[0]
        if input_library == "pandas":
            return predictions.to_pandas().set_axis(data.index)
        if input_library == "pyarrow":
            return predictions.to_arrow()
        return predictions

    def evaluate(
        self,
        data: Any,
        *,
        weight: str | None = None,
        impressions: str | None = None,
        negative_rate: float = 1.0,
        skip_bad_rows: bool = False,
        compare: str | Path | Model | Sequence[str | Path | Model] | Mapping[str, Model] = (),
        by: str | None = None,
        report: str | Path | None = None,
        seed: int = defaults.SEED,
    ) -> dict[str, Any]:
        """Measure the model on labeled data, as `bayesctr evaluate --json` does.

        Args:
            data: Labeled rows: a pandas or Polars data frame, an Arrow table, or one or more
                paths, globs or URIs.
            weight: Column with the number of identical impressions that each row represents.
            impressions: Column with the number of impressions that each row aggregates. The label
                is then the number of clicks among them.
            negative_rate: If `data` is already downsampled, the fraction of the non-clicks that it
                retains. The metrics are corrected to describe the traffic before downsampling.
            skip_bad_rows: Whether to skip rows with the wrong number of columns, an invalid label
                or invalid JSON, instead of raising an error.
            compare: Other predictions to compare with this model's: a `Model`, the path of a model
                file, the name of a column of probabilities in `data`, or a list of these. To
                choose the models' names in the result, pass a dict from name to `Model`.
            by: Field or column to break the metrics down by. Its 12 most frequent values are
                listed, and the remaining values are pooled into one group.
            report: Path of an HTML report with plots to write.
            seed: Seed of the bootstrap that gives the comparisons their confidence intervals.

        Returns:
            A dict with `rows`, `clicks`, `logloss`, `baseline_logloss` (the log-loss of a constant
            prediction), `auc`, `rmse` and `calibration` (predicted / actual clicks). A metric that
            is undefined for the data is None. With `compare`, the key `comparisons` has the metrics
            of each compared model or column, and their differences from this model's metrics. With
            `by`, the key `by` has the metrics for each value of that field.

        Raises:
            InputError: `data` or an argument is invalid, or `report` would overwrite an input or a
                file that is not HTML.
        """
        predictors = [Predictor("this model", self._model), *_create_predictors(compare)]
        read_options = ReadOptions(
            weight_column=weight,
            impressions_column=impressions,
            negative_rate=negative_rate,
            skip_bad_rows=skip_bad_rows,
        )
        comparison = run_evaluation(
            predictors,
            Dataset(data, read_options),
            slice_field=by,
            report_path=None if report is None else Path(report),
            seed=seed,
        )
        return comparison.to_dict()

    def inspect(self, pairs: int = defaults.PAIR_COUNT) -> dict[str, Any]:
        """Report the importance of fields and field pairs, as `bayesctr inspect --json` does.

        Args:
            pairs: Maximum number of field pairs to list.

        Returns:
            A dict with `preset`, `choices` and `pruned_levels` as in `training`, `levels` (the
            number of retained levels), `fields` and `pairs`. `fields` and `pairs` are lists sorted
            by descending `effect`: the standard deviation, over the training rows, of the field's
            or the pair's contribution to the logit. Each item's `low` and `high` bound the effect's
            90% interval, and are None if the model is a point estimate.
        """
        return summarize_importance(self._model, pairs)

    def save(self, path: str | Path) -> None:
        """Write the model to a safetensors file, which `load` and the commands can read.

        Args:
            path: File to write. An existing file is replaced atomically.

        Raises:
            InputError: `path` is a directory or is not writable.
        """
        save_model(self._model, Path(path))


def train(
    data: Any,
    label: str | None = None,
    *,
    spec: str | Path | None = None,
    ignore: str | Sequence[str] = (),
    tables: Mapping[str, Any] | None = None,
    weight: str | None = None,
    impressions: str | None = None,
    negative_rate: float = 1.0,
    skip_bad_rows: bool = False,
    preset: str = defaults.PRESET,
    rank: int | None = None,
    paper_a: float | None = None,
    sweeps: int | None = None,
    draws: int = defaults.DRAW_COUNT,
    seed: int = defaults.SEED,
    threads: int | None = None,
    since: str | float | datetime | None = None,
    through: str | float | datetime | None = None,
    prune: float = defaults.PRUNE_TOLERANCE,
    memory_gb: float | None = None,
    checkpoints: str | Path | None = None,
    checkpoint_seconds: float = defaults.CHECKPOINT_SECONDS,
    engine: Literal["local", "spark"] | None = None,
    master: str | None = None,
    tasks: int | None = None,
    progress: bool = True,
) -> Model:
    """Train a model on a click log, as `bayesctr train` does.

    A *level* is one value of a field, such as one site, and has its own parameters. A *sweep* is
    one pass of the Gibbs sampler over all parameters. A *draw* is one complete set of parameters,
    sampled from the posterior.

    Args:
        data: Labeled rows: a pandas, Polars or Spark data frame, an Arrow table, or one or more
            paths, globs or URIs of files or directories.
        label: Column that indicates whether each impression was clicked. By default, it is taken
            from the spec, or detected from the column names.
        spec: Feature spec: "avazu", "criteo", "ipinyou", "openrtb" or the path of a TOML file. By
            default, it is inferred from the data.
        ignore: Name of a column to exclude from the features, or a list of names.
        tables: Entity tables to join, as a dict from the key column's name to a path or a data
            frame, such as `{"ad": "ads.csv"}`.
        weight: Column with the number of identical impressions that each row represents.
        impressions: Column with the number of impressions that each row aggregates. The label is
            then the number of clicks among them.
        negative_rate: If `data` is already downsampled, the fraction of the non-clicks that it
            retains. Predictions are corrected to describe the traffic before downsampling.
        skip_bad_rows: Whether to skip and count rows with the wrong number of columns, an invalid
            label or invalid JSON, instead of raising an error.
        preset: Kind of model: "sfm", "best", "sfm-paper", "bfm", "fm", "ffm" or "ftrl". "fm",
            "ffm" and "ftrl" are point estimates, and predict no uncertainty.
        rank: Number of latent factors for each level, from 0 to 64. Rank 0 is logistic regression.
            The default is 8, or 4 for "ffm"; "best" chooses it by validation.
        paper_a: Mean of the hyperprior of the "sfm-paper" preset: the hyperparameter `a` in Pan et
            al., *Sparse Factorization Machines for Click-through Rate Prediction*. The default is
            300.
        sweeps: Exact number of sweeps, including warm-up, or of passes over the rows for a point
            estimate. By default, it is chosen automatically.
        draws: Number of posterior draws to store. A 90% interval needs at least 19.
        seed: Random seed. The same data, seed, thread count and CPU give an identical model.
        threads: Number of threads. The default is one for each available core.
        since: Train only on rows after this time: a `datetime`, an ISO 8601 string, seconds or
            milliseconds since 1970, "now", or a duration before now such as "7d". The data must be
            the online learner's feedback archive, or have a time column.
        through: Time at which the data ends, in the formats of `since`. After the model is
            published, the learner replays the feedback that arrived after this time. By default,
            the time is read from the data.
        prune: Log-loss that pruning may add, as a fraction (0 to 1) of a constant prediction's
            log-loss. Pruning removes levels from a large model to reduce its size. 0 disables it.
        memory_gb: Memory limit in GB for this process, or for each Spark task. The default is the
            available memory.
        checkpoints: Directory for checkpoints, from which the same call resumes after an
            interruption. The default is in the user's cache directory.
        checkpoint_seconds: Minimum interval between checkpoints.
        engine: "local" or "spark". The default is "spark" if `data` is a Spark data frame or if
            `master` or `tasks` is set, and otherwise "local".
        master: Spark master URL. By default, Spark uses this machine's cores.
        tasks: Number of Spark tasks. The default is one for each task slot.
        progress: Whether to print the chosen features, a progress bar and the training summary to
            standard error.

    Returns:
        The trained model. `model.training["settled"]` indicates whether the sampler converged.

    Raises:
        InputError: `data`, the spec or an argument is invalid.
        BayesctrError: Training failed for another reason, such as a lack of memory or disk space.
    """
    since_microseconds = parse_time(str(since), "since") if since else None
    through_microseconds = parse_time(str(through), "through") if through else None
    config = TrainingConfig(
        source=data,
        options=TrainingOptions(
            preset=preset,
            rank=rank,
            paper_a=paper_a,
            sweeps=sweeps,
            draws=draws,
            seed=seed,
            prune=prune,
            threads=threads,
            tasks=tasks,
            memory_gb=memory_gb,
            through=through_microseconds,
        ),
        read_options=ReadOptions(
            since=since_microseconds,
            weight_column=weight,
            impressions_column=impressions,
            negative_rate=negative_rate,
            skip_bad_rows=skip_bad_rows,
        ),
        spec=spec,
        # The column names of a pandas data frame need not be strings.
        label=None if label is None else str(label),
        ignore=[ignore] if isinstance(ignore, str) else [str(name) for name in ignore],
        tables=list((tables or {}).items()),
        engine_name=engine,
        spark_master=master,
        checkpoint_directory=checkpoints,
        checkpoint_seconds=checkpoint_seconds,
    )
    listener = ConsoleListener(sys.stderr) if progress else WorkflowListener()
    return Model(run_training(config, listener))


def load(path: str | Path) -> Model:
    """Load a model from a file.

    Args:
        path: File written by `Model.save` or by `bayesctr train --out`.

    Returns:
        The model, which predicts exactly as the saved one did.

    Raises:
        InputError: The file is missing, is corrupt, is not a model, or has a newer format.
    """
    return Model(load_model(Path(path)))


def _create_predictors(compare: object) -> list[Predictor]:
    """Convert the `compare` argument of `Model.evaluate` into named models and columns."""
    named_items: list[tuple[object, object]]
    if isinstance(compare, Mapping):
        named_items = list(compare.items())
    else:
        items = compare if isinstance(compare, list | tuple) else [compare]
        # A `Model` in a list is named "model 2", "model 3" and so on, because the model that is
        # being evaluated is the first. A file or column is named by `load_predictor` instead.
        named_items = [(f"model {number}", item) for number, item in enumerate(items, start=2)]

    predictors = []
    for name, item in named_items:
        if isinstance(item, Model):
            predictors.append(Predictor(str(name), item._model))
        elif isinstance(item, str | Path) and not isinstance(compare, Mapping):
            predictors.append(load_predictor(item))
        else:
            raise InputError(
                f"compare has an item of type {type(item).__name__}. Pass a list of column names, "
                "model files and models, or a dict from name to model."
            )
    return predictors
