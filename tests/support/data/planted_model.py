"""Build a planted model: a small model whose parameters are generated at random, not trained.

Tests compare its predictions with the formulas in `tests.support.reference_model`.
"""

import numpy as np

from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD, Vocabulary
from bayesctr_featurestore.spec.schema import Field, Spec
from bayesctr_model.model import Model
from bayesctr_model.posterior import Posterior, quantize_draws
from bayesctr_model.training_summary import EMPTY_TRAINING_SUMMARY
from tests.support.encoded_values import compute_keys

FIELD_NAMES = ["a", "b", "c"]
FIELD_VALUES = [None, "x", "y", "z"]
"""The values that have a level in each field. None is the missing value."""


def create_planted_model(rank, draw_count, explained_variance_fraction=0):
    """Create a model in which each of `FIELD_NAMES` has a level for each of `FIELD_VALUES`.

    Args:
        rank: Length of the factor vectors.
        draw_count: Number of posterior draws.
        explained_variance_fraction: The value of `Posterior.explained_variance_fraction` for every
            fallback level.

    Returns:
        The model, and a function that maps a field name and a value to the level's unquantized
        parameters, with shape (draw_count, 1 + rank).
    """
    rng = np.random.default_rng(0)
    field_count = len(FIELD_NAMES)
    fallback_level_count = FALLBACK_LEVELS_PER_FIELD * field_count
    level_count = fallback_level_count + field_count * len(FIELD_VALUES)
    draws = rng.normal(0, 0.3, (draw_count, level_count, 1 + rank)).astype(np.float32)
    parameters, quantization_steps = quantize_draws(draws)
    model = Model(
        spec=Spec("click", tuple(Field(name, "category") for name in FIELD_NAMES)),
        vocabulary=Vocabulary.from_keys(
            keys=[compute_keys(FIELD_VALUES)] * field_count,
            bin_edges=[np.empty(0, np.uint64)] * field_count,
        ),
        posterior=Posterior(
            bias=rng.normal(-2, 0.2, draw_count).astype(np.float32),
            parameters=parameters,
            quantization_steps=quantization_steps,
            fallback_variances=np.full((fallback_level_count, 1 + rank), 0.2, np.float32),
            explained_variance_fraction=np.full(
                fallback_level_count, explained_variance_fraction, np.float32
            ),
        ),
        training=EMPTY_TRAINING_SUMMARY,
    )

    def get_parameters(field_name, value):
        first_level_id = fallback_level_count + len(FIELD_VALUES) * FIELD_NAMES.index(field_name)
        return draws[:, first_level_id + FIELD_VALUES.index(value)]

    return model, get_parameters
