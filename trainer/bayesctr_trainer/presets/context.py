"""Define the input and the result of a preset's `fit` function.

In distributed training, the *root* process is the one that collects the result.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from bayesctr_common.parallel.thread_pool import ThreadPool
from bayesctr_featurestore.spec.schema import Spec
from bayesctr_model.scoring.linear_link import LinearizedLink
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.data.memory_budget import MemoryBudget
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.gibbs.chain import Chain, estimate_chain_bytes
from bayesctr_trainer.gibbs.checkpoints import FINGERPRINT_LENGTH, FORMAT_VERSION, Checkpoints
from bayesctr_trainer.gibbs.diagnostics import ChainDiagnostics
from bayesctr_trainer.gibbs.draws import Draw
from bayesctr_trainer.gibbs.likelihoods import LikelihoodType, LogisticLikelihood
from bayesctr_trainer.gibbs.priors import Prior
from bayesctr_trainer.gibbs.runner import SamplingSchedule, run_chains
from bayesctr_trainer.options import ProgressCallback, TrainingOptions
from bayesctr_trainer.presets.ensemble_parameters import EnsembleParameters


class FitResult(NamedTuple):
    """The parameters that a preset has fitted.

    Attributes:
        draws: The posterior draws, or a single point estimate. Only the root process has them.
        loss_trace: The training loss of each sweep or pass.
        diagnostics: The convergence of the chains, or None if the preset runs no chain.
        link: Converts the parameters of `draws` to the logit scale.
        ensemble_parameters: The FTRL, FFM and tree models whose scores are combined with those of
            `draws`. Only the presets best and ffm have them.
        choices: The hyperparameters that the preset chose, as text for the training summary.
    """

    draws: list[Draw]
    loss_trace: list[float]
    diagnostics: ChainDiagnostics | None = None
    link: LinearizedLink = LinearizedLink()
    ensemble_parameters: EnsembleParameters | None = None
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PresetContext:
    """The data and the resources with which a preset trains on one process.

    Attributes:
        training_set: The rows of this process, after any negative sampling.
        level_metadata: The metadata of all levels, which only the root process has.
        spec: The fields of the model.
        options: The training options.
        data_hash: Hash of all rows before negative sampling, independent of their order.
        negative_rate: Fraction of all non-clicks that was retained when the click log was written.
            It excludes the trainer's own negative sampling.
        thread_pool: The threads of this process.
        memory_budget: The memory limit of this process.
        checkpoints: Where the root process saves the progress of the chains.
        progress: Receives the progress of each training stage, such as "sweeps" or "trees".
    """

    training_set: TrainingSet
    level_metadata: LevelMetadata
    spec: Spec
    options: TrainingOptions
    data_hash: int
    negative_rate: float
    thread_pool: ThreadPool
    memory_budget: MemoryBudget
    checkpoints: Checkpoints
    progress: ProgressCallback

    def check_memory(self, additional_bytes: int, rank: int) -> None:
        """Check that an allocation fits in memory. All processes must call this together.

        Args:
            additional_bytes: Estimated size of the allocation on this process.
            rank: Number of factors per level, for the error message.

        Raises:
            BayesctrError: On all processes, if any of them would exceed its memory budget.
        """
        with self.training_set.communicator.propagate_errors():
            self.memory_budget.check_allocation(self.training_set, rank, additional_bytes)

    def create_chain(
        self,
        training_set: TrainingSet,
        rank: int,
        prior: Prior | None = None,
        likelihood: LikelihoodType = LogisticLikelihood,
        chain_index: int = 0,
    ) -> Chain:
        """Create a chain with the job's seed and threads.

        Args:
            training_set: The rows to train on, which can differ from `self.training_set`.
            rank: Number of factors per level.
            prior: The prior, which the chain modifies and so must not share with another chain.
                None selects `BlockLaplacePrior`.
            likelihood: The class of the likelihood.
            chain_index: Index of the chain, which is part of its seed. Memory is checked only for
                chain 0, because only small datasets get more chains.

        Returns:
            A chain that has run no sweep.
        """
        if chain_index == 0:
            chain_bytes = estimate_chain_bytes(training_set, rank, self.thread_pool.thread_count)
            self.check_memory(chain_bytes, rank)
        seed = (self.options.seed, chain_index)
        return Chain(training_set, rank, seed, self.thread_pool, prior, likelihood)

    def create_schedule(self) -> SamplingSchedule:
        """Return the sampling schedule that the options `sweeps` and `draws` specify."""
        return SamplingSchedule(
            sweep_count=self.options.sweeps,
            draw_count=self.options.draws,
            level_count=self.level_metadata.level_count,
        )

    def sample_posterior(
        self,
        create_chain: Callable[[int], Chain],
        rank: int,
        schedule: SamplingSchedule,
        tuning_description: str = "",
    ) -> FitResult:
        """Run chains with checkpoints, resuming an interrupted job if there is one.

        Args:
            create_chain: Returns a new chain, given its index.
            rank: Number of factors per level in those chains.
            schedule: Limits on the numbers of chains, sweeps and draws.
            tuning_description: Any tuned hyperparameters that affect the chains, as text. Only a
                job with the same text is resumed.

        Returns:
            The draws, the loss trace and the diagnostics.
        """
        communicator = self.training_set.communicator
        with communicator.propagate_errors():
            if communicator.is_root:
                self.checkpoints.open_job(self._compute_fingerprint(rank, tuning_description))
                self.checkpoints.snapshots.check_capacity(schedule.estimate_snapshot_bytes(rank))
        run = run_chains(create_chain, schedule, self.checkpoints, partial(self.progress, "sweeps"))
        return FitResult(draws=run.draws, loss_trace=run.loss_trace, diagnostics=run.diagnostics)

    def _compute_fingerprint(self, rank: int, tuning_description: str) -> str:
        """Hash the inputs that determine the chains. A checkpoint must match this hash to resume.

        The hash does not depend on the engine or on the order of the rows.
        """
        values = (
            FORMAT_VERSION,
            self.data_hash,
            self.negative_rate,
            self.options.preset,
            self.options.paper_a,
            self.options.sweeps,
            self.options.draws,
            self.options.seed,
            rank,
            tuning_description,
        )
        text = " ".join(map(str, values)) + self.spec.to_toml()
        return hashlib.sha256(text.encode()).hexdigest()[:FINGERPRINT_LENGTH]
