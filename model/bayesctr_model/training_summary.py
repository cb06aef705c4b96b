"""The metadata that a model stores about its training run."""

import msgspec


class TrainingSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The data, options and diagnostics of a training run.

    The `name=` argument of each attribute is its key in the model file and in the public dictionary
    `bayesctr.Model.training`.

    Attributes:
        row_count: The number of impressions in the dataset.
        click_count: The number of clicks in the dataset.
        sampled_row_count: The number of impressions that training used, which is less than
            `row_count` if training downsampled the non-clicks.
        seed: The random seed.
        chain_count: The number of Gibbs chains, or 0 if the preset has no chain diagnostics.
        sweep_count: The number of sweeps in each chain, including the warm-up. For a preset that
            does not sample, it is the number of training iterations.
        warmup_sweep_count: The number of initial sweeps that yielded no draws, or 0 if the preset
            has no chain diagnostics.
        r_hat: The split R-hat convergence diagnostic of the training loss, if it was computed.
        converged: Whether the chains met the convergence criterion. False without diagnostics.
        negative_rate: The fraction of all non-clicks that the dataset retains (negative sampling).
        skipped_row_count: The number of invalid rows that were skipped.
        pruned_level_count: The number of levels that pruning replaced with fallback levels.
        data_end_microseconds: The `--through` option, or else the dataset's last timestamp, in
            microseconds since 1970. None if there is neither.
        archive_end_offset: The join offset of the last row that training read from the feedback
            archive, if any. It is the time at which the learner joined the row, in microseconds
            since 1970, made unique.
        preset: The name of the preset.
        rank: The requested number of factors per level, or None for the preset's default.
        paper_a: The requested mean of the hyperprior of the preset `sfm-paper`, which Pan et al.
            call a. None for the default.
        loss_trace: The training loss after each sweep or iteration, averaged over any chains.
        choices: Descriptions of the settings that the preset selected automatically.
    """

    row_count: int = msgspec.field(name="rows")
    click_count: int = msgspec.field(name="clicks")
    sampled_row_count: int = msgspec.field(name="sampled_rows")
    seed: int = msgspec.field(name="seed")
    chain_count: int = msgspec.field(name="chains")
    sweep_count: int = msgspec.field(name="sweeps")
    warmup_sweep_count: int = msgspec.field(name="warm_up")
    r_hat: float | None = msgspec.field(name="r_hat")
    converged: bool = msgspec.field(name="settled")
    negative_rate: float = msgspec.field(name="negative_rate", default=1.0)
    skipped_row_count: int = msgspec.field(name="skipped_rows", default=0)
    pruned_level_count: int = msgspec.field(name="pruned_levels", default=0)
    data_end_microseconds: int | None = msgspec.field(name="through", default=None)
    archive_end_offset: int | None = msgspec.field(name="archived_through", default=None)
    preset: str = msgspec.field(name="preset", default="sfm")
    rank: int | None = msgspec.field(name="rank", default=None)
    paper_a: float | None = msgspec.field(name="paper_a", default=None)
    loss_trace: tuple[float, ...] = msgspec.field(name="trace", default=())
    choices: tuple[str, ...] = msgspec.field(name="choices", default=())

    @property
    def watermark(self) -> int | None:
        """The end time of the training data in microseconds since 1970, or None if it is unknown.

        `archive_end_offset` takes precedence, because it identifies the last row exactly.
        """
        return self.archive_end_offset or self.data_end_microseconds

    @property
    def click_rate(self) -> float:
        """The click rate before negative sampling: non-clicks are scaled by 1 / `negative_rate`."""
        non_click_count = (self.row_count - self.click_count) / self.negative_rate
        return self.click_count / (self.click_count + non_click_count or 1)


EMPTY_TRAINING_SUMMARY = TrainingSummary(
    row_count=0,
    click_count=0,
    sampled_row_count=0,
    seed=0,
    chain_count=0,
    sweep_count=0,
    warmup_sweep_count=0,
    r_hat=None,
    converged=False,
)
"""The summary of a model that was constructed without training."""
