"""Fit an ensemble's weights to its base learners' predictions for the validation rows.

The ensemble's logit is a weighted sum of the base learners' logits, plus an intercept. The base
learners are the Sparse Factorization Machine (SFM), FTRL logistic regression, the field-aware
factorization machine (FFM) and boosted trees.

There is one set of weights for *cold-start* rows and another for all other rows, called *warm*. A
cold-start row lacks a field, or has an unseen value in a field where unseen values are rare.
"""

import numpy as np

from bayesctr_common.array_types import BoolArray, Float64Array
from bayesctr_model.losses import sigmoid
from bayesctr_model.scoring.ensemble import COLD_START, INTERCEPT, SFM, TREES, WARM
from bayesctr_trainer.estimators.early_stopping import ValidationSet

# The normal prior of the weights. The columns are SFM, FTRL, FFM, TREES and INTERCEPT.
PRIOR_WEIGHTS = np.array(
    [
        [0.35, 0.1, 0.2, 0.35, 0.0],  # WARM
        [0.25, 0.25, 0.25, 0.15, 0.0],  # COLD_START
    ]
)
"""Prior means of the weights.

The cold-start weights sum to less than 1, because every base learner is less accurate on such rows.
"""
_PRIOR_STANDARD_DEVIATIONS = np.array(
    [
        [0.15, 0.1, 0.15, 0.15, 0.05],  # WARM
        [0.05, 0.05, 0.05, 0.05, 0.05],  # COLD_START
    ]
)
_WEIGHT_SUM_STANDARD_DEVIATION = 0.04
"""Prior standard deviation of the sum of the base learners' weights.

The base learners are calibrated, so the sum varies less than an individual weight.
"""
_TREE_HALF_WEIGHT_CLICK_COUNT = 200
"""Number of validation clicks at which half of the trees' prior weight moves to the SFM."""

_NEWTON_ITERATION_COUNT = 30
_NEWTON_STEP_SIZE = 0.5


def fit_stacking_weights(
    validation_set: ValidationSet,
    logits: Float64Array,
    is_cold_start: BoolArray,
    base_log_odds: float,
    is_chronological: bool,
) -> Float64Array:
    """Fit the weights for warm and cold-start rows by regularized logistic regression.

    Args:
        validation_set: Rows that the base learners were not trained on.
        logits: The base learners' logits without the rows' negative sampling offsets, shape
            (base learners, validation rows).
        is_cold_start: Whether each validation row is a cold-start row.
        base_log_odds: Log odds of the click rate in the whole click log.
        is_chronological: Whether the validation rows are later than the training rows.

    Returns:
        The weights, shape (2, base learners + 1), in the layout of `PRIOR_WEIGHTS`.
    """
    if is_chronological:
        # The click rate may have drifted since the training rows. The base learners will learn
        # the drift when they are retrained on all rows, so calibrate `logits` before the fit.
        biases = [validation_set.fit_calibration_bias(learner_logits) for learner_logits in logits]
        logits = logits + np.array(biases)[:, None]
    row_count = len(validation_set.row_indices)
    design_matrix = np.vstack([logits - base_log_odds, np.ones(row_count)]).T

    # Trees are inaccurate on small data, so a low click count moves their prior weight to the SFM.
    weights = PRIOR_WEIGHTS.copy()
    click_count = validation_set.impression_counts @ validation_set.clicks
    transferred_weights = weights[:, TREES] / (1 + click_count / _TREE_HALF_WEIGHT_CLICK_COUNT)
    weights[:, TREES] -= transferred_weights
    weights[:, SFM] += transferred_weights

    for weight_set_index, row_mask in ((WARM, ~is_cold_start), (COLD_START, is_cold_start)):
        weights[weight_set_index] = _fit_nonnegative_weights(
            validation_set.select_rows(row_mask),
            design_matrix[row_mask],
            base_log_odds,
            prior_means=weights[weight_set_index],
            prior_standard_deviations=_PRIOR_STANDARD_DEVIATIONS[weight_set_index],
        )
    # The fit used logits centered on base_log_odds. Convert the intercept for uncentered logits.
    weights[:, INTERCEPT] += base_log_odds * (1 - weights[:, :INTERCEPT].sum(axis=1))
    return weights


def _fit_nonnegative_weights(
    validation_set: ValidationSet,
    design_matrix: Float64Array,
    base_log_odds: float,
    prior_means: Float64Array,
    prior_standard_deviations: Float64Array,
) -> Float64Array:
    """Maximize the posterior by projected Newton steps. Only the intercept may be negative."""
    prior_precision = np.diag(prior_standard_deviations**-2)
    # Add the prior on the sum of the base learners' weights, whose indices precede INTERCEPT.
    prior_precision[:INTERCEPT, :INTERCEPT] += _WEIGHT_SUM_STANDARD_DEVIATION**-2
    lower_bounds = np.zeros(len(prior_means))
    lower_bounds[INTERCEPT] = -np.inf
    impression_counts = validation_set.impression_counts

    weights = prior_means.copy()
    for _ in range(_NEWTON_ITERATION_COUNT):
        probabilities = sigmoid(base_log_odds + validation_set.offsets + design_matrix @ weights)
        gradient = (impression_counts * (validation_set.clicks - probabilities)) @ design_matrix
        gradient -= prior_precision @ (weights - prior_means)
        row_hessians = impression_counts * probabilities * (1 - probabilities)
        hessian = (design_matrix.T * row_hessians) @ design_matrix + prior_precision
        # A weight at its bound stays there unless the gradient points away from the bound.
        is_free = (weights > lower_bounds) | (gradient > 0)
        newton_step = np.linalg.solve(hessian[np.ix_(is_free, is_free)], gradient[is_free])
        weights[is_free] += _NEWTON_STEP_SIZE * newton_step
        weights = np.maximum(weights, lower_bounds)
    return np.asarray(weights)
