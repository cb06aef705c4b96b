"""Tune and train the base learners of the preset best, except for the Gibbs-sampled model.

The three base learners here are FTRL (logistic regression trained by FTRL-Proximal), the FFM
(field-aware factorization machine), and *the trees*: the mean of two gradient-boosted forests. In
an *oblivious* tree, all nodes of one depth have the same split. In a *depthwise* tree, each node
has its own.

The inputs of the trees are statistics of blocks and of crosses. A *block* is a set of levels that
never occur in the same row, such as a single-valued field. A *cross* is a combination of blocks.
"""

from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from bayesctr_model.scoring.target_statistics import TargetStatistics
from bayesctr_model.scoring.trees import Forest
from bayesctr_trainer.data.csr_dataset import CsrDataset, compute_linear_scores
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.data.validation_split import shuffle_sort_keys
from bayesctr_trainer.estimators.early_stopping import EarlyStopping, ValidationSet
from bayesctr_trainer.estimators.ffm.epochs import fit_ffm, train_with_early_stopping
from bayesctr_trainer.estimators.gbdt.boosting import Tree, generate_boosted_trees
from bayesctr_trainer.estimators.gbdt.cross_selection import select_crosses
from bayesctr_trainer.estimators.gbdt.target_encoding import (
    FOLD_COUNT,
    HashedBlocks,
    TargetEncoder,
)
from bayesctr_trainer.estimators.logistic_regression import (
    compute_progressive_scores,
    fit_logistic_regression,
)
from bayesctr_trainer.options import DEFAULT_FFM_RANK
from bayesctr_trainer.presets.context import PresetContext
from bayesctr_trainer.presets.point_estimates import create_ffm_optimizer

_FOREST_COUNT = 2
"""One forest of oblivious trees, and one of depthwise trees. Their logits are averaged."""
_OBLIVIOUS_FOREST_INDEX = 0
_TREES_PER_BATCH = 10
"""Number of trees that are added to each forest between two validations or progress reports."""
_TREE_COUNT_MULTIPLIER = 1.5
"""Ratio of the final tree count to the count that is best in tuning.

It exceeds 1 because the final training has more rows, and because a forest's best tree count is
higher in an ensemble than by itself.
"""
_CROSS_SELECTION_ROW_COUNT = 100_000
"""Maximum number of random rows on which the crosses are selected."""


class TuningResult(NamedTuple):
    """The hyperparameters that `tune_base_learners` chose, and the resulting predictions.

    Attributes:
        validation_logits: The logits of FTRL, the FFM and the trees, shape (3, validation rows).
        epoch_count: Number of epochs for the FFM.
        crosses: A mask of the blocks that each cross combines, shape (crosses, blocks).
        tree_count: Number of trees for each forest in the final training.
    """

    validation_logits: Float64Array
    epoch_count: int
    crosses: BoolArray
    tree_count: int


class BaseLearners(NamedTuple):
    """The trained parameters of FTRL, the FFM and the trees.

    Attributes:
        level_ids: Id of each level that FTRL and the FFM were trained on.
        biases: The intercepts of FTRL, the FFM and the trees. No other attribute includes them.
        weights: FTRL's weight for each level of `level_ids`.
        ffm_parameters: The FFM's parameters, with a row for each level of `level_ids`.
        target_statistics: The impression counts and click rates that the forests use as inputs.
        oblivious_forest: The boosted oblivious trees.
        depthwise_forest: The boosted depthwise trees.
    """

    level_ids: Int64Array
    biases: Float64Array
    weights: Float32Array
    ffm_parameters: Float32Array
    target_statistics: TargetStatistics
    oblivious_forest: Forest
    depthwise_forest: Forest


def tune_base_learners(
    context: PresetContext,
    training_set: TrainingSet,
    hashed_blocks: HashedBlocks,
    validation_set: ValidationSet,
) -> TuningResult:
    """Train each base learner without the validation rows, and predict those rows.

    The FFM's epoch count and the tree count are selected by early stopping.

    Args:
        context: Provides the threads, the memory budget, the progress callback and the seed.
        training_set: The rows, in which the validation rows have a row weight of 0.
        hashed_blocks: The hashed values of the same rows, from which the trees' inputs are
            computed. Unlike in `training_set`, each rare value is distinct.
        validation_set: The validation rows of `training_set`.

    Returns:
        The hyperparameters for `fit_base_learners`, and the logits for stacking.
    """
    dataset = CsrDataset.from_training_set(training_set)
    row_order = training_set.compute_row_order()

    regression = fit_logistic_regression(dataset, row_order, training_set.compute_log_odds())
    ftrl_logits = regression.bias + compute_linear_scores(
        dataset, regression.weights, validation_set.row_indices
    )
    epoch_count, ffm_logits = _tune_ffm(context, dataset, row_order, validation_set)
    crosses = _select_feature_crosses(context, training_set, dataset, hashed_blocks)
    tree_count, tree_logits = _tune_forests(
        context, training_set, dataset, TargetEncoder(hashed_blocks, crosses), validation_set
    )
    return TuningResult(
        validation_logits=np.array([ftrl_logits, ffm_logits, tree_logits]),
        epoch_count=epoch_count,
        crosses=crosses,
        tree_count=tree_count,
    )


def fit_base_learners(
    context: PresetContext,
    training_set: TrainingSet,
    hashed_blocks: HashedBlocks,
    tuning_result: TuningResult,
) -> BaseLearners:
    """Train each base learner with the tuned hyperparameters.

    Args:
        context: Provides the threads, the memory budget, the progress callback and the seed.
        training_set: The rows, including those that tuning used for validation.
        hashed_blocks: The hashed values of the same rows, from which the trees' inputs are
            computed. Unlike in `training_set`, each rare value is distinct.
        tuning_result: The result of `tune_base_learners`.

    Returns:
        The trained parameters.
    """
    dataset = CsrDataset.from_training_set(training_set)
    row_order = training_set.compute_row_order()
    log_odds = training_set.compute_log_odds()

    regression = fit_logistic_regression(dataset, row_order, log_odds)

    optimizer = create_ffm_optimizer(context, DEFAULT_FFM_RANK, dataset)
    # `fit_ffm` adjusts the bias so that the mean prediction matches the latest rows' click rate.
    calibration_set = ValidationSet.from_latest_rows(dataset, row_order)
    fit_ffm(
        optimizer, tuning_result.epoch_count, calibration_set, partial(context.progress, "passes")
    )

    encoder = TargetEncoder(hashed_blocks, tuning_result.crosses)
    forest_trainer = _ForestTrainer(context, training_set, dataset, encoder)
    while forest_trainer.tree_count < tuning_result.tree_count:
        forest_trainer.add_trees()
        context.progress("trees", forest_trainer.tree_count, tuning_result.tree_count)
    oblivious_forest, depthwise_forest = forest_trainer.export_forests()

    return BaseLearners(
        level_ids=dataset.level_ids,
        biases=np.array([regression.bias, optimizer.bias, log_odds]),
        weights=regression.weights,
        target_statistics=encoder.build_target_statistics(dataset),
        ffm_parameters=optimizer.export_parameters(),
        oblivious_forest=oblivious_forest,
        depthwise_forest=depthwise_forest,
    )


def _tune_ffm(
    context: PresetContext,
    dataset: CsrDataset,
    row_order: Int64Array,
    validation_set: ValidationSet,
) -> tuple[int, np.ndarray]:
    """Return the epoch count that early stopping selects, and the validation logits at that epoch.

    The logits include a bias that calibrates the FFM to the click rate of the latest training rows.
    """
    optimizer = create_ffm_optimizer(context, DEFAULT_FFM_RANK, dataset)
    early_stopping = train_with_early_stopping(
        optimizer, validation_set, partial(context.progress, "trials")
    )
    calibration_set = ValidationSet.from_latest_rows(dataset, row_order)
    bias = calibration_set.fit_calibration_bias(optimizer.score_rows(calibration_set.row_indices))
    return early_stopping.best_step_count, early_stopping.best_logits + bias


def _tune_forests(
    context: PresetContext,
    training_set: TrainingSet,
    dataset: CsrDataset,
    encoder: TargetEncoder,
    validation_set: ValidationSet,
) -> tuple[int, np.ndarray]:
    """Return the final training's tree count, and the validation logits of the best step."""
    forest_trainer = _ForestTrainer(context, training_set, dataset, encoder)
    # For `EarlyStopping`, one step is one tree in each forest.
    early_stopping = EarlyStopping(
        validation_set, default_step_count=100, max_steps_without_improvement=80, max_step_count=600
    )
    while early_stopping.should_continue:
        forest_trainer.add_trees()
        logits = forest_trainer.scores[:, validation_set.row_indices].mean(axis=0)
        early_stopping.record_step(forest_trainer.tree_count, logits)
        context.progress("trees", forest_trainer.tree_count, None)
    batch_count = round(_TREE_COUNT_MULTIPLIER * early_stopping.best_step_count / _TREES_PER_BATCH)
    return _TREES_PER_BATCH * batch_count, early_stopping.best_logits


def _select_feature_crosses(
    context: PresetContext,
    training_set: TrainingSet,
    dataset: CsrDataset,
    hashed_blocks: HashedBlocks,
) -> BoolArray:
    """Select the crosses that best explain a linear model's residuals on random rows.

    Return a mask of the blocks in each cross, shape (crosses, blocks).
    """
    assert training_set.sort_keys is not None
    random_keys = shuffle_sort_keys(training_set.sort_keys, context.options.seed, by_time=False)
    random_order = training_set._replace(sort_keys=random_keys).compute_row_order()
    row_indices = random_order[:_CROSS_SELECTION_ROW_COUNT]
    scores = compute_progressive_scores(dataset, row_indices, training_set.compute_log_odds())
    scores = (scores + dataset.offsets)[row_indices]
    hashes = hashed_blocks.hashes.take(row_indices, axis=1)
    random_keys = random_keys[row_indices]

    # An input row with several impressions becomes a click row and a non-click row, which have the
    # same key and features, and so are adjacent. The second row was scored after training on the
    # first, which reveals the second row's label. So give the second row the first row's score.
    (first_indices_of_pairs,) = np.nonzero(
        (np.diff(random_keys) == 0) & (np.diff(hashes.sum(axis=0)) == 0)
    )
    scores[first_indices_of_pairs + 1] = scores[first_indices_of_pairs]
    return select_crosses(
        hashes,
        training_set.clicks[row_indices],
        training_set.impression_counts[row_indices],
        scores,
        random_keys,
    )


class _ForestTrainer:
    """Trains both forests, in parallel if there are several threads.

    Each forest has its own folds. A row's inputs are computed from the rows of the other folds.

    Attributes:
        scores: Each forest's current logit of every row, shape (forests, rows).
    """

    def __init__(
        self,
        context: PresetContext,
        training_set: TrainingSet,
        dataset: CsrDataset,
        encoder: TargetEncoder,
    ) -> None:
        self._thread_pool = context.thread_pool
        self._encoder = encoder
        self._trees_by_forest: list[list[Tree]] = [[] for _ in range(_FOREST_COUNT)]
        self.scores = np.full(
            (_FOREST_COUNT, len(training_set.clicks)), training_set.compute_log_odds(), np.float32
        )
        self._tree_generators = []
        for forest_index, scores in enumerate(self.scores):
            rng = np.random.default_rng([context.options.seed, forest_index])
            bins = encoder.encode_out_of_fold(dataset, _assign_folds(rng, training_set))
            self._tree_generators.append(
                generate_boosted_trees(
                    bins, dataset, scores, rng, is_oblivious=forest_index == _OBLIVIOUS_FOREST_INDEX
                )
            )

    @property
    def tree_count(self) -> int:
        """The number of trees in each forest."""
        return len(self._trees_by_forest[0])

    def add_trees(self) -> None:
        """Add `_TREES_PER_BATCH` trees to each forest, and update `scores`."""

        def extend_forests(_thread_index: int, start: int, stop: int) -> None:
            for forest_index in range(start, stop):
                new_trees = islice(self._tree_generators[forest_index], _TREES_PER_BATCH)
                self._trees_by_forest[forest_index] += new_trees

        if self._thread_pool.thread_count > 1:
            forest_ranges = [(index, index + 1) for index in range(_FOREST_COUNT)]
        else:
            forest_ranges = [(0, _FOREST_COUNT)]
        self._thread_pool.map_ranges(extend_forests, forest_ranges)

    def export_forests(self) -> list[Forest]:
        """Convert the trees to the model's format, with leaf values divided by `_FOREST_COUNT`.

        The sum of the exported forests' logits is then the mean of the trained forests' logits.
        """
        forests = []
        for trees in self._trees_by_forest:
            split_features = np.array([tree.split_features for tree in trees])
            split_bins = np.array([tree.split_bins for tree in trees])
            leaf_values = np.array([tree.leaf_values for tree in trees])
            forests.append(
                Forest(
                    split_features.astype(np.int32),
                    self._encoder.get_bin_thresholds()[split_features, split_bins],
                    leaf_values / np.float32(_FOREST_COUNT),
                )
            )
        return forests


def _assign_folds(rng: np.random.Generator, training_set: TrainingSet) -> Int64Array:
    """Return each row's fold index. The folds are consecutive time ranges of about equal size.

    A fold's size is its row count. Rows with the same timestamp are ordered at random. The training
    rows are in `FOLD_COUNT` folds, and the validation rows get the index `FOLD_COUNT`.
    """
    assert training_set.sort_keys is not None
    sort_keys = shuffle_sort_keys(training_set.sort_keys, int(rng.integers(2**32)))
    is_training = training_set.impression_counts > 0
    training_keys = np.sort(sort_keys[is_training])
    boundaries = training_keys[np.arange(1, FOLD_COUNT) * len(training_keys) // FOLD_COUNT]
    return np.where(is_training, np.searchsorted(boundaries, sort_keys), FOLD_COUNT)
