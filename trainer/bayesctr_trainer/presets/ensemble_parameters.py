"""Hold the fitted parameters of an ensemble until pruning has determined the model's levels."""

from dataclasses import dataclass

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int64Array
from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD
from bayesctr_model.scoring.ensemble import EMPTY_ENSEMBLE, Ensemble, StackingWeights
from bayesctr_model.scoring.target_statistics import TargetStatistics
from bayesctr_model.scoring.trees import Forest
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.estimators.ffm.export import export_embeddings
from bayesctr_trainer.presets.cold_start import find_fields_with_low_unseen_rate


@dataclass(frozen=True, kw_only=True)
class EnsembleParameters:
    """The stacking weights and the parameters of all base learners but the SFM, before pruning.

    An ensemble has four base learners: the SFM (the sparse factorization machine, whose parameters
    are the model's draws), FTRL (a logistic regression), the FFM (a field-aware factorization
    machine), and the trees, which consist of two forests.

    A *cold-start* row lacks a field, or has an unseen value in a field where unseen values are
    rare. Every other row is *warm*.

    Attributes:
        stacking_weights: For warm and for cold-start rows, the weights of the SFM, FTRL, the FFM
            and the trees, and then the intercept, shape (2, 5).
        detects_cold_start: Whether cold-start rows use their own stacking weights. If False, every
            row is scored as warm.
        level_ids: Id of each level that FTRL and the FFM were trained on.
        ftrl_weights: FTRL's weight for each level of `level_ids`.
        ffm_parameters: The FFM's parameters, with a row for each level of `level_ids`.
        target_statistics: The impression counts and click rates that the forests use as inputs.
        oblivious_forest: The boosted trees in which all nodes of one depth have the same split.
        depthwise_forest: The boosted trees in which each node has its own split.
    """

    stacking_weights: Float32Array
    detects_cold_start: bool
    level_ids: Int64Array
    ftrl_weights: Float32Array
    ffm_parameters: Float32Array
    target_statistics: TargetStatistics = EMPTY_ENSEMBLE.target_statistics
    oblivious_forest: Forest = EMPTY_ENSEMBLE.oblivious_forest
    depthwise_forest: Forest = EMPTY_ENSEMBLE.depthwise_forest

    def build_ensemble(self, level_metadata: LevelMetadata, is_pruned: BoolArray) -> Ensemble:
        """Index the parameters by the levels of the pruned model.

        Args:
            level_metadata: The field and the impression count of every level.
            is_pruned: True for each level id that the model omits.

        Returns:
            The ensemble to store in the model.
        """
        field_count = len(level_metadata.fields)
        is_cold_start_fallback = np.zeros(FALLBACK_LEVELS_PER_FIELD * field_count, bool)
        if self.detects_cold_start:
            # Each field has a fallback level for unseen values, and one for rows that lack the
            # field. Those for unseen values come first. Mark the ones that indicate a cold start.
            is_cold_start_fallback[:field_count] = find_fields_with_low_unseen_rate(
                level_metadata, is_pruned
            )
            is_cold_start_fallback[field_count:] = True
        return Ensemble(
            stacking=StackingWeights(self.stacking_weights, is_cold_start_fallback),
            embeddings=export_embeddings(
                level_metadata, is_pruned, self.level_ids, self.ftrl_weights, self.ffm_parameters
            ),
            target_statistics=self.target_statistics,
            oblivious_forest=self.oblivious_forest,
            depthwise_forest=self.depthwise_forest,
        )
