"""Summarize a model's feature importance and pruning, for `inspect` and `Model.inspect`."""

from typing import Any

import numpy as np

from bayesctr_model.model import Model


def summarize_importance(model: Model, pair_count: int) -> dict[str, Any]:
    """Return the JSON object of `bayesctr inspect --json`.

    Fields and pairs are sorted by descending effect. An effect is the standard deviation, over the
    training rows, of the field's or the pair's contribution to the logit.

    Args:
        model: Model to describe.
        pair_count: Maximum number of field pairs to list. A model of rank 0 has no pairs.
    """
    fields = model.spec.fields
    # Shape (3, field_count, field_count): each effect's posterior mean, and the lower and upper
    # bound of its 90% interval. The effects of single fields are on the diagonal.
    effects = model.importance.effects
    mean_effects = effects[0]
    retained_level_counts, pruned_level_counts = model.importance.level_counts

    def describe_effect(first_field_index: int, second_field_index: int) -> dict[str, float | None]:
        """Return the effect of a pair of fields, or of one field if the indices are equal."""
        mean, low, high = effects[:, first_field_index, second_field_index].tolist()
        if not model.has_posterior:
            return {"effect": mean, "low": None, "high": None}
        return {"effect": mean, "low": low, "high": high}

    field_summaries = [
        {
            "name": fields[field_index].name,
            "kind": fields[field_index].kind,
            **describe_effect(field_index, field_index),
            "levels": int(retained_level_counts[field_index]),
            "pruned_levels": int(pruned_level_counts[field_index]),
        }
        for field_index in np.argsort(-mean_effects.diagonal())
    ]

    if model.posterior.rank == 0:
        pair_count = 0
    # The upper triangle, without the diagonal, has each pair of fields once.
    first_field_indices, second_field_indices = np.triu_indices(len(fields), k=1)
    mean_pair_effects = mean_effects[first_field_indices, second_field_indices]
    top_pair_indices = np.argsort(-mean_pair_effects)[:pair_count]
    pair_summaries = [
        {
            "names": [fields[first_field_index].name, fields[second_field_index].name],
            **describe_effect(first_field_index, second_field_index),
        }
        for first_field_index, second_field_index in zip(
            first_field_indices[top_pair_indices],
            second_field_indices[top_pair_indices],
            strict=True,
        )
    ]
    return {
        "preset": model.training.preset,
        "choices": list(model.training.choices),
        "levels": int(retained_level_counts.sum()),
        "pruned_levels": int(pruned_level_counts.sum()),
        "fields": field_summaries,
        "pairs": pair_summaries,
    }
