"""Obtain click probabilities from a model, or from a column of another system's predictions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from bayesctr_common.array_types import Float32Array, Float64Array
from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import Batch, find_column_name, is_list_type
from bayesctr_featurestore.batches.dataframes import parse_floats
from bayesctr_featurestore.batches.labels import reject_invalid_values
from bayesctr_model.model import Model
from bayesctr_trainer.batch_prediction import predict_batch

PROBABILITY_EPSILON = 1e-15
"""A column's probabilities are clipped to [epsilon, 1 - epsilon], to keep the loss finite."""


class Predictor(NamedTuple):
    """A source of predictions to evaluate.

    Attributes:
        name: The name to show in the results.
        model: The model. With None, `name` is a column of the dataset that holds probabilities.
    """

    name: str
    model: Model | None = None

    def predict(self, batch: Batch) -> tuple[Float32Array | Float64Array, Float32Array | None]:
        """Predict each row of a batch.

        Args:
            batch: At least one row.

        Returns:
            The click probability of each row, and the width of each row's credible interval. The
            widths are None unless the predictor is a model with a posterior.

        Raises:
            InputError: If a column is absent or has an invalid value.
        """
        if self.model is None:
            return _read_probability_column(batch, self.name), None
        frame = predict_batch(self.model, batch)
        widths = (frame["high"] - frame["low"]).to_numpy() if self.model.has_posterior else None
        return frame["ctr"].to_numpy(), widths


def is_model_file(path: str | Path) -> bool:
    """Return whether a path ends in .safetensors, or is a file with a safetensors header.

    Args:
        path: A command-line argument that may be a path. The file need not exist.
    """
    if str(path).endswith(".safetensors"):
        return True
    try:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            # A safetensors file starts with its header's length as a little-endian 64-bit integer,
            # whose upper 4 bytes are 0 in practice. The header follows, and is a JSON object.
            return file.read(10)[4:] == b'\0\0\0\0{"'
    except OSError:
        return False


def rename_columns_for_model(model: Model, batch: Batch, positional_names: Sequence[str]) -> Batch:
    """Rename the columns of a file with no header to the names that one model expects.

    Such a file is parsed once for all models, and its columns are named by `positional_names`. This
    model may have other names for the same positions, in `model.spec.columns`.

    Args:
        model: The model that is about to encode the batch.
        batch: The rows.
        positional_names: The names that the parser assigns to the columns of such a file.

    Returns:
        The renamed batch. `batch` is returned unchanged if `model.spec.columns` is empty or differs
        in length from `positional_names`, if the batch's first columns are not `positional_names`,
        or if the batch already has all of the model's input columns.
    """
    model_names = list(model.spec.columns)
    batch_names = batch.table.column_names
    if not model_names or len(model_names) != len(positional_names):
        return batch
    if batch_names[: len(model_names)] != list(positional_names):
        return batch
    if all(find_column_name(column.name, batch_names) for column in model.plan.inputs.values()):
        return batch
    extra_names = batch_names[len(model_names) :]
    return replace(batch, table=batch.table.rename_columns(model_names + extra_names))


def _read_probability_column(batch: Batch, name: str) -> Float64Array:
    """Read and validate a column of probabilities.

    The result is clipped to the range from `PROBABILITY_EPSILON` to 1 - `PROBABILITY_EPSILON`.
    """
    if find_column_name(name, batch.table.column_names) is None:
        available_names = quote_value(", ".join(batch.table.column_names), max_length=300)
        raise InputError(
            f"{quote_value(name, max_length=200)} is neither a model file nor a column of "
            f"{batch.source}, whose columns are {available_names}. "
            "Pass one of these to --compare, or a file written by `train --out`."
        )
    column = batch.get_column(name)
    values = pl.Series(column)
    if is_list_type(column.type):
        # In JSON Lines, a list in one row makes the whole column a list column. Unwrap the one-item
        # lists, so that the error names the row that has several values.
        values = pl.select(pl.when(values.list.len() == 1).then(values.list.first())).to_series()
    try:
        probabilities = parse_floats(values)
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{batch.source}: {name} has type {column.type}, expected click probabilities. "
            "Convert it to numbers."
        ) from error
    reject_invalid_values(
        batch,
        name,
        is_invalid=~((probabilities >= 0) & (probabilities <= 1)),
        expected="a click probability from 0 to 1",
        advice="Every row needs a probability, not a percentage or a logit.",
    )
    return probabilities.clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
