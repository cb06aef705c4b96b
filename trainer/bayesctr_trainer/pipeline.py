"""Run the training pipeline: encode the data, fit a preset, prune, and build the model.

`fit_model` runs the first two steps, and `TrainingResult.build_model` runs the other two. The local
engine calls `fit_model` in one process. The Spark engine calls it on the driver and on every task
at the same time. The *root* process, which collects the result, is then the driver.
"""

from itertools import repeat
from typing import NamedTuple

import msgspec
import numpy as np

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.parallel.cpu_count import get_usable_cpu_count
from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.encoding.lookup_table import LookupRecords
from bayesctr_featurestore.spec.schema import with_table_files
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_model.model import Model
from bayesctr_model.scoring.ensemble import EMPTY_ENSEMBLE
from bayesctr_model.training_summary import TrainingSummary
from bayesctr_trainer.data.memory_budget import MemoryBudget
from bayesctr_trainer.data.negative_sampling import sample_non_clicks
from bayesctr_trainer.data.preprocessing import encode_dataset
from bayesctr_trainer.gibbs.checkpoints import Checkpoints
from bayesctr_trainer.gibbs.posterior_builder import PosteriorBuilder
from bayesctr_trainer.gibbs.pruning import select_pruned_levels
from bayesctr_trainer.options import ProgressCallback, TrainingOptions
from bayesctr_trainer.presets.context import FitResult, PresetContext
from bayesctr_trainer.presets.ensemble import fit_stack, sample_base_learner_rows
from bayesctr_trainer.presets.registry import resolve_preset


class TrainingResult(NamedTuple):
    """The inputs of `build_model`. They do not include the training rows.

    Attributes:
        resolved_spec: The fields of the model, and the entity tables that they use.
        aggregate_records: The statistics of the training rows, such as a group's click rate, that
            the model looks up to compute its aggregate features.
        fit_result: The parameters that the preset fitted.
        posterior_builder: Converts the draws of `fit_result` to the model's format.
        summary: The training summary, without the pruned level count that `build_model` adds.
        pruning_budget: Log-loss that pruning may add, as a fraction of the log-loss of predicting
            the mean click rate.
    """

    resolved_spec: ResolvedSpec
    aggregate_records: LookupRecords
    fit_result: FitResult
    posterior_builder: PosteriorBuilder
    summary: TrainingSummary
    pruning_budget: float

    def build_model(self) -> Model:
        """Prune the levels and assemble the model.

        Call this inside the `with` block of the job's `Checkpoints`. The draws may be stored in
        files, which are deleted when that block exits.
        """
        builder = self.posterior_builder
        is_pruned = select_pruned_levels(builder, self.pruning_budget)
        posterior = builder.build_posterior(is_pruned)
        vocabulary = builder.level_metadata.build_vocabulary(is_pruned)
        ensemble = EMPTY_ENSEMBLE
        if ensemble_parameters := self.fit_result.ensemble_parameters:
            ensemble = ensemble_parameters.build_ensemble(builder.level_metadata, is_pruned)
        return Model(
            # The model contains the rows of the entity tables, so it omits their file names.
            spec=with_table_files(self.resolved_spec.spec, repeat("")),
            vocabulary=vocabulary,
            posterior=posterior,
            training=msgspec.structs.replace(self.summary, pruned_level_count=int(is_pruned.sum())),
            statistics=self.aggregate_records,
            tables=self.resolved_spec.table_records,
            importance=builder.build_feature_importance(is_pruned),
            ensemble=ensemble,
            link_mean_rate=self.fit_result.link.mean_rate,
        )


def fit_model(
    dataset: Dataset,
    resolved_spec: ResolvedSpec,
    options: TrainingOptions,
    communicator: Communicator,
    checkpoints: Checkpoints,
    progress: ProgressCallback,
) -> TrainingResult | None:
    """Encode the dataset and fit the preset to it. All processes must call this together.

    Args:
        dataset: This process's partition of the click log.
        resolved_spec: The fields to train on.
        options: The training options.
        communicator: Connection to the other processes.
        checkpoints: Where the root process saves progress. Other processes do not write to it.
        progress: Receives the progress of each stage.

    Returns:
        The result on the root process, and None on the others.

    Raises:
        BayesctrError: If the options or the data are invalid, if there is too little memory or disk
            space, or if the training loss is not finite.
    """
    preset = resolve_preset(options)
    memory_budget = MemoryBudget(communicator, options.memory_gb)

    # The tuple is unpacked, and large inputs are deleted after their last use, to free memory.
    training_set, level_metadata, aggregate_records, last_timestamp, skipped_row_count, columns = (
        encode_dataset(
            dataset,
            resolved_spec,
            communicator,
            memory_budget,
            progress,
            keep_sort_keys=preset.needs_sort_keys,
            keep_columns=preset.is_stacked,
        )
    )
    # A sum of row hashes (`row_keys`) identifies the data for checkpoints, in any row order.
    (data_hash,) = communicator.all_reduce_sum(training_set.row_keys.sum(dtype=np.uint64))
    impression_count, click_count = training_set.compute_totals()
    is_selected_row = np.broadcast_to(True, len(training_set.clicks))
    if preset.uses_negative_sampling:
        training_set, is_selected_row = sample_non_clicks(training_set, options.seed)

    with ThreadPool(options.threads or get_usable_cpu_count()) as thread_pool:
        context = PresetContext(
            training_set=training_set,
            level_metadata=level_metadata,
            spec=resolved_spec.spec,
            options=options,
            data_hash=int(data_hash),
            negative_rate=dataset.options.negative_rate,
            thread_pool=thread_pool,
            memory_budget=memory_budget,
            checkpoints=checkpoints,
            progress=progress,
        )
        if preset.is_stacked:
            # Train the other base learners first. Their tuning also selects the rank for `fit`.
            base_learner_subset = sample_base_learner_rows(context, columns, is_selected_row)
            del columns, is_selected_row
            stack = fit_stack(context, base_learner_subset)
            del base_learner_subset
            fit_result = preset.fit(context, stack.sfm_rank)._replace(
                ensemble_parameters=stack.parameters, choices=stack.choices
            )
        else:
            del is_selected_row
            rank = preset.default_rank if options.rank is None else options.rank
            fit_result = preset.fit(context, rank)

    sampled_impression_count, _ = training_set.compute_totals()
    if not communicator.is_root:
        return None

    diagnostics = fit_result.diagnostics
    summary = TrainingSummary(
        row_count=round(impression_count),
        click_count=round(click_count),
        sampled_row_count=round(sampled_impression_count),
        skipped_row_count=skipped_row_count,
        negative_rate=dataset.options.negative_rate,
        data_end_microseconds=options.through or last_timestamp,
        archive_end_offset=_get_archive_end_offset(dataset, options),
        preset=options.preset,
        seed=int(options.seed),
        rank=None if options.rank is None else int(options.rank),
        paper_a=None if options.paper_a is None else float(options.paper_a),
        choices=fit_result.choices,
        sweep_count=len(fit_result.loss_trace),
        loss_trace=tuple(fit_result.loss_trace),
        chain_count=diagnostics.chain_count if diagnostics else 0,
        warmup_sweep_count=int(diagnostics.warmup_sweep_count) if diagnostics else 0,
        r_hat=diagnostics.r_hat if diagnostics else None,
        converged=diagnostics.has_converged if diagnostics else False,
    )
    return TrainingResult(
        resolved_spec=resolved_spec,
        aggregate_records=aggregate_records,
        fit_result=fit_result,
        posterior_builder=PosteriorBuilder(
            level_metadata, fit_result.draws, impression_count, click_count, fit_result.link
        ),
        summary=summary,
        pruning_budget=options.prune if preset.supports_pruning else 0,
    )


def _get_archive_end_offset(dataset: Dataset, options: TrainingOptions) -> int | None:
    """Return the join offset of the last archived row that was trained on, or None.

    A join offset is the time at which the learner labeled a row, in microseconds since 1970. The
    result is None if `dataset` has no archived rows. It is also None if `options.through` is set
    and `dataset.archive_end_offset`, which excludes the newest archived rows, is not.
    """
    if options.through and not dataset.archive_end_offset:
        return None
    return dataset.last_archive_offset
