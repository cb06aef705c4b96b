"""Convert draws into the posterior of a model file, reading a chunk of levels at a time.

Theta is a level's weight followed by its factors, and each of those 1 + rank values is a
*coordinate*. A field's *pooled level* is shared by its values that occur only once in training. A
*block* is a set of levels of one field that have the same prior.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from bayesctr_common.kernels.simd import round_up_to_lanes
from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD
from bayesctr_model.feature_importance import (
    FeatureImportance,
    compute_draw_effects,
    summarize_effects,
)
from bayesctr_model.posterior import Posterior, quantize_draws
from bayesctr_model.scoring.linear_link import LinearizedLink
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.gibbs.draws import Draw

MAX_POOLED_LEVEL_WEIGHT = 0.8
"""Largest mixing coefficient of a field's pooled level in the parameters of an unseen value.

It is below 1 because an unseen value can become frequent, whereas all pooled values are rare.
"""

_HALF_CREDIBILITY_CLICK_COUNT = 30
"""Expected click count at which a pooled level's credibility is 1/2. See `PosteriorBuilder`."""
_MAX_VARIANCE_FRACTION_IN_MEAN = 2 / 3
"""Largest fraction of an unseen value's prior variance that may affect its mean click rate.

The sigmoid is convex at low click rates, so variance in the logit raises the mean click rate.
With the full variance, predictions for unseen values of simulated click logs are 3% too high.
"""
_BASE_AVERAGING_WEIGHT = 0.01
"""Amount that each level with impressions adds to its block's averaging weight.

`_set_unseen_value_variances` adds 1 more for a level with exactly one impression. Without
`_BASE_AVERAGING_WEIGHT`, the averaging weights would sum to 0 for a field that has no such level.
"""
_CHUNK_PARAMETER_COUNT = 1 << 22
"""Approximate number of parameters, over all draws, in a chunk of `iterate_parameter_chunks`."""
_CHUNK_LEVEL_COUNT = 8192
"""Number of levels of one draw that are converted to float64 at a time."""


class PosteriorBuilder:
    """Builds the model's posterior and feature importance, including the fallback levels.

    Each field has two fallback levels, which scoring uses for input that has no trained level:

    - *Unseen value*: the prior mean, moved toward the field's pooled level in proportion to that
      level's *credibility*, which is c / (c + `_HALF_CREDIBILITY_CLICK_COUNT`). Here c is the
      pooled level's impression count times the mean click rate.
    - *Absent field*, for a row that lacks a field that every training row had: the mean of the
      field's parameters over the training rows.

    The unseen-value fallbacks of all fields come first, and then the absent-field fallbacks.

    Args:
        level_metadata: The field, block and impression count of every level.
        draws: The sampled parameters. Their files must exist for as long as this object is used.
        impression_count: Number of impressions in the dataset, before negative sampling.
        click_count: Number of clicks in the dataset.
        link: Converts the parameters of the draws to the logit scale.

    Attributes:
        level_metadata: The field, block and impression count of every level.
        impression_count: Number of impressions in the dataset, before negative sampling.
        click_count: Number of clicks in the dataset.
        fallback_parameters: Theta of the fallback levels, shape (draws, fallbacks, coordinates).
        fallback_variances: Variance of a value's theta around its fallback level, shape
            (fallbacks, coordinates).
    """

    def __init__(
        self,
        level_metadata: LevelMetadata,
        draws: Sequence[Draw],
        impression_count: float,
        click_count: float,
        link: LinearizedLink,
    ) -> None:
        self.level_metadata = level_metadata
        self.impression_count = impression_count
        self.click_count = click_count
        self._draws = draws
        self._field_slices = level_metadata.get_field_slices()
        self._field_count = len(self._field_slices)
        occurrence_counts = [
            level_metadata.impression_counts[field_slice].sum()
            for field_slice in self._field_slices
        ]
        # Each field's mean number of levels in a row, which exceeds 1 for a multi-valued field.
        self._levels_per_row = (np.array(occurrence_counts) / impression_count).clip(1)
        self._coordinate_count = len(draws[0].prior_means)
        self._coordinate_scales = link.get_coordinate_scales(self._coordinate_count - 1)
        biases = np.array([draw.bias for draw in draws])
        self._biases = link.convert_bias_to_logit(biases).astype(np.float32)

        fallback_count = FALLBACK_LEVELS_PER_FIELD * self._field_count
        # The credibility of each fallback level. It stays 0 for the absent-field fallbacks.
        self._credibilities = np.zeros(fallback_count, np.float32)
        self.fallback_parameters = np.zeros(
            (len(draws), fallback_count, self._coordinate_count), np.float32
        )
        self.fallback_variances = np.zeros((fallback_count, self._coordinate_count), np.float32)

        self._set_unseen_value_parameters()
        self._set_unseen_value_variances()
        self._effects = self._set_absent_field_fallbacks()
        self._set_constant_field_fallbacks()

    def load_parameters(self, level_ids: Int64Array) -> Float32Array:
        """Read theta of the levels `level_ids` from every draw, on the logit scale.

        Args:
            level_ids: The levels to read.

        Returns:
            An array of shape (draws, levels, coordinates).
        """
        shape = (len(self._draws), len(level_ids), self._coordinate_count)
        parameters = np.empty(shape, np.float32)
        for draw, output in zip(self._draws, parameters, strict=True):
            np.divide(
                draw.load_parameters().take(level_ids, axis=0), self._coordinate_scales, out=output
            )
        return parameters

    def iterate_parameter_chunks(
        self, level_ids: Int64Array
    ) -> Iterator[tuple[slice, Float32Array]]:
        """Call `load_parameters` for one chunk of levels at a time, to bound the memory.

        Args:
            level_ids: The levels to read.

        Yields:
            A slice of `level_ids`, and the parameters of those levels.
        """
        parameters_per_level = len(self._draws) * self._coordinate_count
        chunk_size = max(1, _CHUNK_PARAMETER_COUNT // parameters_per_level)
        for start in range(0, len(level_ids), chunk_size):
            chunk_slice = slice(start, start + chunk_size)
            yield chunk_slice, self.load_parameters(level_ids[chunk_slice])

    def build_posterior(self, is_pruned: BoolArray) -> Posterior:
        """Quantize the draws of the fallback levels and of the retained levels.

        Args:
            is_pruned: True for each level id to omit.

        Returns:
            The posterior, whose levels match `LevelMetadata.build_vocabulary(is_pruned)`.
        """
        level_ids = self.level_metadata.get_retained_level_ids(is_pruned)
        fallback_count = len(self.fallback_variances)
        level_count = fallback_count + len(level_ids)
        padded_draw_count = round_up_to_lanes(len(self._draws))
        parameters = np.zeros((level_count, self._coordinate_count, padded_draw_count), np.int16)
        quantization_steps = np.empty(level_count, np.float32)

        parameters[:fallback_count], quantization_steps[:fallback_count] = quantize_draws(
            self.fallback_parameters
        )
        retained_parameters = parameters[fallback_count:]
        retained_steps = quantization_steps[fallback_count:]
        for chunk_slice, chunk_parameters in self.iterate_parameter_chunks(level_ids):
            retained_parameters[chunk_slice], retained_steps[chunk_slice] = quantize_draws(
                chunk_parameters
            )
        # Training divided the feature values by `value_scales`. Scoring uses the undivided values,
        # so divide the parameters instead.
        retained_steps /= self.level_metadata.value_scales[level_ids]

        # The fraction of each fallback's variance that scoring excludes from the mean click rate.
        explained_fractions = self._credibilities.copy()
        unseen_slice = slice(self._field_count)
        explained_fractions[unseen_slice] = 1 - _MAX_VARIANCE_FRACTION_IN_MEAN * (
            1 - explained_fractions[unseen_slice]
        )
        return Posterior(
            bias=self._biases,
            parameters=parameters,
            quantization_steps=quantization_steps,
            fallback_variances=self.fallback_variances,
            explained_variance_fraction=explained_fractions,
        )

    def build_feature_importance(self, is_pruned: BoolArray) -> FeatureImportance:
        """Combine the effects of the fields with their numbers of retained and pruned levels.

        An *effect* is the standard deviation of the logit that is due to one field or field pair.

        Args:
            is_pruned: True for each level id that the model omits.

        Returns:
            The feature importance. Its effects are those of the model before pruning.
        """
        level_counts = np.array([field.level_count for field in self.level_metadata.fields])
        pruned_counts = np.array(
            [is_pruned[field_slice].sum() for field_slice in self._field_slices]
        )
        return FeatureImportance(
            effects=self._effects,
            level_counts=np.array([level_counts - pruned_counts, pruned_counts]),
        )

    def _set_unseen_value_parameters(self) -> None:
        """Set theta = mu + MAX_POOLED_LEVEL_WEIGHT * credibility * (pooled theta - mu).

        Here mu is the prior mean.
        """
        unseen_slice = slice(self._field_count)
        pooled_level_ids = self.level_metadata.get_pooled_level_ids()
        pooled_counts = self.level_metadata.impression_counts[pooled_level_ids]
        expected_click_counts = pooled_counts * self.click_count / self.impression_count
        self._credibilities[unseen_slice] = expected_click_counts / (
            expected_click_counts + _HALF_CREDIBILITY_CLICK_COUNT
        )

        prior_means = np.array([draw.prior_means for draw in self._draws])
        prior_means = prior_means[:, None] / self._coordinate_scales
        parameters = self.fallback_parameters[:, unseen_slice]
        parameters[:] = self.load_parameters(pooled_level_ids) - prior_means
        parameters *= MAX_POOLED_LEVEL_WEIGHT * self._credibilities[unseen_slice, None]
        parameters += prior_means

    def _set_unseen_value_variances(self) -> None:
        """Set each unseen-value variance to a weighted mean of the field's blocks' prior variances.

        By the Good-Turing estimate, the probability that a new value belongs to a block is
        proportional to the block's number of levels with one impression. That number, plus
        `_BASE_AVERAGING_WEIGHT` for each level with impressions, is the block's averaging weight.
        """
        block_variances = np.mean([draw.prior_variances for draw in self._draws], axis=0)
        block_variances = block_variances / self._coordinate_scales**2
        for field_index, field_slice in enumerate(self._field_slices):
            impression_counts = self.level_metadata.impression_counts[field_slice]
            level_averaging_weights = (impression_counts == 1) + _BASE_AVERAGING_WEIGHT * (
                impression_counts > 0
            )
            block_averaging_weights = np.bincount(
                self.level_metadata.block_indices[field_slice],
                level_averaging_weights,
                len(block_variances),
            )
            self.fallback_variances[field_index] = np.average(
                block_variances, axis=0, weights=block_averaging_weights
            )

    def _set_absent_field_fallbacks(self) -> Float32Array:
        """Set each absent-field fallback to the mean and variance from `_compute_field_moments`.

        Return `FeatureImportance.effects`, which come from the same moments.
        """
        absent_slice = slice(self._field_count, None)
        draw_effects = []
        for draw_index, draw in enumerate(self._draws):
            means, covariances = self._compute_field_moments(draw)
            self.fallback_parameters[draw_index, absent_slice] = means
            variances = covariances.diagonal(axis1=1, axis2=2).clip(0)
            self.fallback_variances[absent_slice] += variances / len(self._draws)
            draw_effects.append(compute_draw_effects(means, covariances))
        return summarize_effects(draw_effects)

    def _compute_field_moments(self, draw: Draw) -> tuple[Float64Array, Float64Array]:
        """Return the mean and the covariance matrix, over the rows, of each field's contribution.

        A field contributes the sum of x * theta over its levels in a row, where x is the feature
        value. The levels of a multi-valued field in one row are treated as independent.
        """
        parameters = draw.load_parameters() / self._coordinate_scales
        means = np.zeros((self._field_count, self._coordinate_count))
        second_moments = np.zeros((*means.shape, self._coordinate_count))
        for field_index, field_slice in enumerate(self._field_slices):
            for start in range(field_slice.start, field_slice.stop, _CHUNK_LEVEL_COUNT):
                chunk_slice = slice(start, min(start + _CHUNK_LEVEL_COUNT, field_slice.stop))
                chunk_parameters = parameters[chunk_slice].astype(float)
                # Each level's mean x and mean x^2 over all rows, with x = 0 where it is absent.
                value_means = self.level_metadata.value_moments[chunk_slice] / self.impression_count
                means[field_index] += value_means[:, 0] @ chunk_parameters
                weighted_parameters = value_means[:, 1:] * chunk_parameters
                second_moments[field_index] += weighted_parameters.T @ chunk_parameters
        mean_products = means[:, :, None] * means[:, None]
        return means, second_moments - mean_products / self._levels_per_row[:, None, None]

    def _set_constant_field_fallbacks(self) -> None:
        """Replace the unseen-value fallback of each *constant* field.

        A field is constant if only one of its levels has impressions. With the same value in every
        row, the field acts as a second bias, so the data does not determine its prior. An unseen
        value gets the field's mean parameters, and the median unseen-value variance of the
        non-constant fields, or 0 if there are none.
        """
        impression_counts = self.level_metadata.impression_counts
        is_constant = np.array(
            [
                np.count_nonzero(impression_counts[field_slice]) == 1
                for field_slice in self._field_slices
            ]
        )
        non_constant_variances = self.fallback_variances[: self._field_count][~is_constant]
        for field_index in np.flatnonzero(is_constant):
            # The absent-field fallback holds the field's mean parameters over the training rows.
            absent_index = self._field_count + field_index
            self.fallback_parameters[:, field_index] = self.fallback_parameters[:, absent_index]
            self._credibilities[field_index] = 1
            self.fallback_variances[field_index] = (
                np.median(non_constant_variances, axis=0) if len(non_constant_variances) else 0
            )
