"""A trained model, which predicts from the JSON of a request or from encoded features."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np

from bayesctr_common.array_types import Float32Array, Int64Array, UInt8Array
from bayesctr_common.errors import InputError
from bayesctr_common.kernels.borrowed_reference import BorrowedReference
from bayesctr_common.kernels.hash_table import has_key
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, hash_keys
from bayesctr_common.kernels.jit import as_runtime_value, compile_for_signature, gil_kernel
from bayesctr_common.kernels.simd import round_up_to_lanes
from bayesctr_featurestore.encoding.derived_features import (
    FeatureDeriver,
    derive_features,
    raise_for_derivation_error,
    select_model_features,
)
from bayesctr_featurestore.encoding.encoder import Encoder, SparseFeatures, encode_texts
from bayesctr_featurestore.encoding.json_flattener import (
    CONTEXT_ROW,
    JsonFlattener,
    NameTable,
    decode_unknown_names,
    flatten_json,
    format_request_location,
)
from bayesctr_featurestore.encoding.lookup_table import (
    EMPTY_LOOKUP_RECORDS,
    LookupRecords,
    LookupTable,
)
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY
from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD, Vocabulary
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Field, Spec
from bayesctr_model.corrections import Corrections
from bayesctr_model.feature_importance import FeatureImportance
from bayesctr_model.posterior import Posterior, quantize_draws
from bayesctr_model.scoring.ensemble import EMPTY_ENSEMBLE, Ensemble, compute_ensemble_offsets
from bayesctr_model.scoring.factorization_machine import Scorer, score_features
from bayesctr_model.scoring.posterior_summary import summarize_draws
from bayesctr_model.training_summary import EMPTY_TRAINING_SUMMARY, TrainingSummary

_DEVIATE_PERMUTATION_COUNT = 1024
"""The number of rows of `Scorer.normal_deviates`."""

_KernelArguments = tuple[NameTable, Int64Array, FeatureDeriver, Vocabulary, Scorer, Ensemble]


class Model:
    """A trained model.

    Each constructor argument except `link_mean_rate` is also an attribute of the same name.

    Attributes:
        plan: The input columns and derivation steps of `spec`.
        encoder: Encodes the input columns.
        deriver: Computes the derived fields, with the current entity tables.
        scorer: The posterior with the current online corrections.
    """

    def __init__(
        self,
        spec: Spec,
        vocabulary: Vocabulary,
        posterior: Posterior,
        training: TrainingSummary,
        statistics: LookupRecords = EMPTY_LOOKUP_RECORDS,
        tables: LookupRecords = EMPTY_LOOKUP_RECORDS,
        importance: FeatureImportance | None = None,
        ensemble: Ensemble = EMPTY_ENSEMBLE,
        link_mean_rate: float = 0.0,
    ) -> None:
        """Validate the components, and create a model with no online corrections.

        Args:
            spec: The label and the fields.
            vocabulary: Maps each field's values to their levels.
            posterior: The draws of the parameters of the Sparse Factorization Machine (SFM).
            training: Metadata about the training run.
            statistics: The aggregate features and the quantiles of `real` fields, from training.
            tables: The rows of the entity tables at training time.
            importance: The effect of each field and pair of fields. The default is all zeros.
            ensemble: The base learners other than the SFM, and the stacking weights, if any.
            link_mean_rate: The mean click rate if the model was fitted with a Gaussian likelihood
                (see `LinearizedLink`), or 0 for a logistic likelihood.

        Raises:
            InputError: The components are inconsistent with each other.
        """
        field_count = len(spec.fields)
        if importance is None:
            importance = FeatureImportance.create_empty(field_count)
        posterior.validate(field_count)
        level_count = len(posterior.quantization_steps)
        vocabulary.validate(field_count, level_count)
        ensemble.validate(field_count, level_count)
        importance.validate(field_count)

        self.spec = spec
        self.vocabulary = vocabulary
        self.posterior = posterior
        self.training = training
        self.statistics = statistics
        self.tables = tables
        self.importance = importance
        self.ensemble = ensemble

        self.plan = FeaturePlan(spec)
        self._flattener = JsonFlattener(self.plan.inputs, [spec.label, *spec.columns])
        self.encoder = Encoder(self.plan.inputs)
        self.deriver = FeatureDeriver.from_plan(
            self.plan, LookupTable.from_records(statistics), LookupTable.from_records(tables)
        )
        self.scorer = Scorer(
            posterior=posterior,
            corrections=Corrections.create_empty(posterior),
            normal_deviates=_build_normal_deviates(posterior.draw_count),
            link_mean_rate=float(link_mean_rate),
        )

    def with_corrections(self, corrections: Corrections) -> Model:
        """Return a shallow copy that applies `corrections` when it scores.

        Args:
            corrections: The online corrections. In-place changes to their arrays affect the copy.
        """
        model = copy.copy(self)
        model.scorer = self.scorer._replace(corrections=corrections)
        return model

    def with_tables(self, tables: LookupTable) -> Model:
        """Return a shallow copy that joins `tables` instead of the current entity tables.

        Args:
            tables: The rows of all entity tables. The copy's attribute `tables` still holds the
                tables as they were at training time.
        """
        model = copy.copy(self)
        model.deriver = self.deriver._replace(tables=tables)
        return model

    @property
    def level_count(self) -> int:
        """The number of levels, including the fallback levels."""
        return len(self.posterior.quantization_steps)

    @property
    def has_posterior(self) -> bool:
        """Whether there are several draws. A point estimate has one draw, and no uncertainty."""
        return self.posterior.draw_count > 1

    def list_rarely_missing_fields(self) -> list[str]:
        """Return the names of the input fields that were never or rarely missing in training.

        These are the spec's fields that are read directly from a column, and whose missing value
        has no level of its own.
        """
        bucket_hashes = self.vocabulary.bucket_hashes
        bucket_levels = self.vocabulary.bucket_levels
        return [
            column.name
            for field_index, column in self.plan.inputs.items()
            if field_index < len(self.spec.fields)
            and not has_key(bucket_hashes, bucket_levels, field_index, MISSING_KEY)
        ]

    def encode_request(self, json: bytes, max_rows: int) -> tuple[SparseFeatures, int]:
        """Parse a request, encode its values and compute the derived fields. This is thread-safe.

        Args:
            json: Valid, comma-separated JSON objects: the context, and then each candidate.
            max_rows: The maximum number of candidates.

        Returns:
            The entries of the spec's fields, and the number of candidates.

        Raises:
            InputError: The request is invalid or, as `LimitError`, too large.
        """
        texts, row_count = self._flattener.flatten(
            json, max_rows, format_request_location, allow_no_values=False
        )
        features = self.encoder.encode(texts, format_request_location)
        if not self.plan.steps:
            return features, row_count
        derived_features, error_code, row_index, field_index = derive_features(
            self.deriver, features, CONTEXT_ROW, row_count
        )
        raise_for_derivation_error(
            self.plan, format_request_location, error_code, row_index, field_index
        )
        features = select_model_features(features, derived_features, len(self.spec.fields))
        return features, row_count

    def compute_offsets(self, features: SparseFeatures, row_count: int) -> Float32Array:
        """Compute the logit offset that the ensemble adds to all draws of each row.

        Args:
            features: The entries of the spec's fields.
            row_count: The number of rows, excluding the context.

        Returns:
            One offset for each row. All are 0 if the model has no ensemble.
        """
        return compute_ensemble_offsets(
            self.ensemble, self.scorer, self.vocabulary, features, row_count
        )

    def predict_features(
        self, features: SparseFeatures, row_count: int, sample_draw_index: int = 0
    ) -> Float32Array:
        """Predict from encoded features.

        Args:
            features: The entries of the spec's fields.
            row_count: The number of rows, excluding the context.
            sample_draw_index: The index of the draw for the `sample` column, modulo the draw count.

        Returns:
            The ctr, std, low, high and sample (`PREDICTION_COLUMNS`), with shape (5, row_count).
        """
        offsets = self.compute_offsets(features, row_count)
        logits = score_features(self.scorer, self.vocabulary, features, offsets)
        draw_count = self.posterior.draw_count
        return summarize_draws(logits, draw_count, sample_draw_index % draw_count)[:, :row_count]

    def predict_json(
        self, json: bytes, max_rows: int, sample_draw_index: int = 0
    ) -> tuple[Float32Array, list[str]]:
        """Predict for each candidate of a request.

        This equals `encode_request` followed by `predict_features`, in a single kernel call.

        Args:
            json: Valid, comma-separated JSON objects: the context, and then each candidate.
            max_rows: The maximum number of candidates.
            sample_draw_index: The index of the draw for the `sample` column, modulo the draw count.

        Returns:
            The ctr, std, low, high and sample (`PREDICTION_COLUMNS`) with shape
            (5, candidate count), and the request's top-level names that are not in the spec.

        Raises:
            InputError: The request is invalid or, as `LimitError`, too large.
        """
        has_error, predictions, unknown_names = _get_request_kernel()(
            np.frombuffer(json, np.uint8),
            max_rows,
            sample_draw_index,
            self._kernel_arguments.pointer,
        )
        if has_error:
            self.encode_request(json, max_rows)  # Raises the error with its row and field.
        return predictions, decode_unknown_names(unknown_names) if len(unknown_names) else []

    def prepare_for_requests(self) -> None:
        """Build the kernel argument cache now, so that it does not delay the first request."""
        _ = self._kernel_arguments

    @cached_property
    def _kernel_arguments(self) -> BorrowedReference[_KernelArguments]:
        """All arrays that `_predict_json` reads, behind one pointer."""
        return BorrowedReference(
            (
                self._flattener.name_table,
                self.encoder.rules,
                self.deriver,
                self.vocabulary,
                self.scorer,
                self.ensemble,
            )
        )

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached kernel arguments from a copy or pickle.

        They would be stale in the copies that `with_corrections` and `with_tables` return.
        """
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(value, BorrowedReference)
        }


@cache
def _get_request_kernel() -> Callable[..., tuple[bool, Float32Array, UInt8Array]]:
    """Return a compiled `_predict_json` that skips Numba's type dispatch.

    One signature suffices, because the kernel arguments of all models have the same Numba types.
    """
    kernel_arguments = create_placeholder_model()._kernel_arguments
    example_json = np.frombuffer(b"{}", np.uint8)
    max_rows = sample_draw_index = 0  # Only the types of the arguments matter.
    return compile_for_signature(
        _predict_json, example_json, max_rows, sample_draw_index, kernel_arguments.pointer
    )


@gil_kernel
def _predict_json(
    json: UInt8Array, max_rows: int, sample_draw_index: int, model_pointer: list[_KernelArguments]
) -> tuple[bool, Float32Array, UInt8Array]:
    """Return whether the request is invalid, the predictions, and the unknown names.

    `model_pointer` is `Model._kernel_arguments.pointer`. Parsing, encoding and scoring are in one
    kernel, because a return to Python costs more than scoring a candidate.
    """
    name_table, rules, deriver, vocabulary, scorer, ensemble = model_pointer[0]
    has_context_per_row = as_runtime_value(False)
    texts, unknown_names, json_error_code, row_count, _ = flatten_json(
        json, name_table, max_rows, has_context_per_row
    )
    features, feature_error_code, _, _, _ = encode_texts(texts, rules)
    if len(deriver.steps) and not (json_error_code or feature_error_code):
        derived_features, feature_error_code, _, _ = derive_features(
            deriver, features, as_runtime_value(CONTEXT_ROW), row_count
        )
        features = select_model_features(features, derived_features, deriver.model_field_count)
    if json_error_code or feature_error_code:
        # The slice gives this array the same Numba type as the predictions below.
        return True, np.empty((0, 1), np.float32)[:, :0], unknown_names

    offsets = compute_ensemble_offsets(ensemble, scorer, vocabulary, features, row_count)
    logits = score_features(scorer, vocabulary, features, offsets)
    draw_count = len(scorer.posterior.bias)
    predictions = summarize_draws(logits, draw_count, sample_draw_index % draw_count)
    return False, predictions[:, :row_count], unknown_names


def compile_scoring_kernels() -> None:
    """Compile all kernels that `Model.predict_json` uses, or load them from Numba's cache."""
    model = create_placeholder_model()
    model.encode_request(b'{"price": 1}, {}', max_rows=1)
    with suppress(InputError):  # A missing required value also runs the error path.
        model.predict_json(b'{"price": null}, {}', max_rows=1)


def create_placeholder_model() -> Model:
    """Create an all-zero model with one required number field, `price`, for compiling kernels."""
    empty_keys = np.empty(0, np.uint64)
    # One draw, only fallback levels, and rank 0.
    parameters, quantization_steps = quantize_draws(
        np.zeros((1, FALLBACK_LEVELS_PER_FIELD, 1), np.float32)
    )
    return Model(
        spec=Spec("click", (Field("price", "number", required=True),)),
        vocabulary=Vocabulary.from_keys(keys=[empty_keys], bin_edges=[empty_keys]),
        posterior=Posterior(
            bias=np.zeros(1, np.float32),
            parameters=parameters,
            quantization_steps=quantization_steps,
            fallback_variances=np.zeros((FALLBACK_LEVELS_PER_FIELD, 1), np.float32),
            explained_variance_fraction=np.zeros(FALLBACK_LEVELS_PER_FIELD, np.float32),
        ),
        training=EMPTY_TRAINING_SUMMARY,
    )


@cache
def _build_normal_deviates(draw_count: int) -> Float32Array:
    """Return a table whose rows are permutations of `draw_count` standard normal quantiles.

    Unlike random deviates, every permutation has mean 0 and, with several draws, variance 1, up to
    rounding error. Rows are padded with zeros to whole SIMD vectors. The permutations come from a
    hash, because NumPy does not guarantee the same shuffle in every release.
    """
    probabilities = [(index + 0.5) / draw_count for index in range(draw_count)]
    quantiles = np.array([NormalDist().inv_cdf(probability) for probability in probabilities])
    counters = np.arange(1, _DEVIATE_PERMUTATION_COUNT * draw_count + 1, dtype=np.uint64)
    permutations = hash_keys(GOLDEN_GAMMA * counters).reshape(-1, draw_count).argsort()
    table = np.zeros((_DEVIATE_PERMUTATION_COUNT, round_up_to_lanes(draw_count)), np.float32)
    table[:, :draw_count] = quantiles[permutations] / (quantiles.std() or 1)
    return table
