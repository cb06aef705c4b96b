"""Format the summaries that the commands print for specs, training runs, metrics and exclusions."""

from bayesctr.formatting.terminal import format_count, format_labeled_line
from bayesctr_common.timestamps import format_time
from bayesctr_featurestore.archive.exclusions import Exclusion
from bayesctr_featurestore.spec.schema import AGGREGATE_KINDS, TIME_KINDS
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_model.metrics import Metrics
from bayesctr_model.model import Model
from bayesctr_model.scoring.posterior_summary import TAIL_PROBABILITY
from bayesctr_model.training_summary import TrainingSummary
from bayesctr_trainer.gibbs.diagnostics import R_HAT_THRESHOLD

_FIELD_KINDS_BY_HEADING = {
    "Categories": ["category"],
    "Binned numbers": ["number"],
    "Real values": ["real"],
    "Sparse vectors": ["sparse"],
    "Times": TIME_KINDS,
    "Crosses": ["cross"],
    "Aggregates": AGGREGATE_KINDS,
}
_POINT_ESTIMATE_PRESETS = ("fm", "ffm", "ftrl")
"""Presets that have no posterior, and so no Markov chain to report on."""
_SUGGESTED_SWEEP_FACTOR = 4
"""If the sampler has not converged, the summary suggests this multiple of the sweep count."""


def format_resolved_spec(resolved_spec: ResolvedSpec) -> str:
    """Format the label column, the fields by kind, the entity tables and the excluded columns.

    Args:
        resolved_spec: The spec that training will use.
    """
    spec = resolved_spec.spec
    lines = [format_labeled_line("Label", spec.label)]
    for heading, kinds in _FIELD_KINDS_BY_HEADING.items():
        if field_names := [field.name for field in spec.fields if field.kind in kinds]:
            lines.append(format_labeled_line(heading, ", ".join(field_names)))
    for table in spec.tables:
        description = f"{', '.join(table.columns)} (joined on {table.key})"
        lines.append(format_labeled_line("Table", description))

    column_names_by_reason: dict[str, list[str]] = {}
    for column_name, reason in resolved_spec.excluded_columns.items():
        column_names_by_reason.setdefault(reason, []).append(column_name)
    for reason, column_names in column_names_by_reason.items():
        lines.append(format_labeled_line("Left out", f"{', '.join(column_names)} ({reason})"))
    return "\n".join(lines)


def format_training_summary(model: Model, resumed_sweep_count: int) -> str:
    """Format the size of the data and the model, the length of training, and its convergence.

    Args:
        model: The model that was trained.
        resumed_sweep_count: Number of sweeps that were restored from a checkpoint.
    """
    training = model.training
    lines = [
        format_labeled_line("Rows", _describe_training_rows(training)),
        format_labeled_line("Model", _describe_model_size(model)),
    ]
    for index, choice in enumerate(training.choices):
        lines.append(format_labeled_line("Tuned" if index == 0 else "", choice))

    resume_note = ""
    if resumed_sweep_count:
        resume_note = f". Training resumed from a checkpoint after sweep {resumed_sweep_count:,}"
    if training.preset in _POINT_ESTIMATE_PRESETS:
        passes_text = format_count(training.sweep_count, "pass", "passes")
        lines.append(format_labeled_line("Fitted", passes_text + resume_note))
    else:
        sweeps_text = (
            f"{training.sweep_count:,} sweeps, {training.warmup_sweep_count:,} of them warm-up"
        )
        if training.chain_count > 1:
            sweeps_text = f"{training.chain_count} chains of {sweeps_text}"
        lines.append(format_labeled_line("Sampled", sweeps_text + resume_note))
        lines.append(format_labeled_line("Chain", _describe_convergence(model)))
    return "\n".join(lines)


def format_skipped_rows(row_count: int) -> str:
    """Format the number of rows that `--skip-bad-rows` skipped, without a final period.

    Args:
        row_count: Number of skipped rows.
    """
    return f"Skipped {format_count(row_count, 'bad row')}"


def format_metrics(metrics: Metrics) -> str:
    """Format the row and click counts, and one line for each metric.

    Args:
        metrics: Metrics of one predictor.
    """
    counts_text = f"{metrics.row_count:,}, with {metrics.click_count:,} clicks"
    baseline_note = f" (a constant prediction: {metrics.baseline_logloss:.4f})"
    return "\n".join(
        [
            format_labeled_line("Rows", counts_text),
            _format_metric_line("Log-loss", metrics.logloss, baseline_note),
            _format_metric_line("AUC", metrics.auc),
            _format_metric_line("RMSE", metrics.rmse),
            _format_metric_line("Calibration", metrics.calibration, " (predicted / actual clicks)"),
        ]
    )


def format_held_out_rows(end_offset: int) -> str:
    """Format the line that reports which archived rows are reserved for the validation gate.

    Args:
        end_offset: Join offset of the last training row: the time at which the learner labeled it,
            in microseconds since 1970.
    """
    description = f"rows archived after {format_time(end_offset)}, for the validation gate"
    return format_labeled_line("Held out", description)


def format_catch_up_note(model: Model) -> str:
    """Format a note on which archived feedback the learner replays for a new version.

    Args:
        model: The model that was published.
    """
    if data_end_time := model.training.watermark:
        return (
            f"The training data ends at {format_time(data_end_time)}, "
            "so feedback since then is replayed."
        )
    return (
        "No earlier feedback is replayed, because the training data has no timestamps. "
        "Use `train --through` to set its end time."
    )


def format_exclusion(name: str, exclusion: Exclusion) -> str:
    """Format an exclusion's name, time range and conditions on one line.

    Args:
        name: Name of the exclusion, which `exclude --undo` accepts.
        exclusion: The exclusion.
    """
    start = format_time(exclusion.start_microseconds)
    end = format_time(exclusion.end_microseconds)
    conditions = "".join(f" {field}={value}" for field, value in exclusion.conditions.items())
    return f"{name}  {start} to {end}{conditions}"


def _format_metric_line(label: str, value: float | None, note: str = "") -> str:
    text = "not defined for these rows" if value is None else f"{value:.4f}{note}"
    return format_labeled_line(label, text)


def _describe_training_rows(training: TrainingSummary) -> str:
    text = (
        f"{training.row_count:,}, with {training.click_count:,} clicks: "
        f"a click rate of {training.click_rate:.3%}"
    )
    if training.negative_rate < 1:
        text += f" in the full traffic, before negative sampling at {training.negative_rate:.3g}"
    if training.skipped_row_count:
        text += f". {format_skipped_rows(training.skipped_row_count)}"
    if training.sampled_row_count < training.row_count:
        text += (
            f". Clicks are rare, so training used a sample of {training.sampled_row_count:,} rows "
            "and corrected for the sampling"
        )
    return text


def _describe_model_size(model: Model) -> str:
    training = model.training
    draw_count = model.posterior.draw_count
    text = f"{training.preset}, {model.level_count:,} levels"
    # The preset "ffm" stores its factors outside `model.posterior`, whose rank does not apply.
    if training.preset != "ffm":
        text += f", rank {model.posterior.rank}"
    text += f", {draw_count} draws" if model.has_posterior else ", point estimate"
    if training.pruned_level_count:
        text += (
            f". Another {training.pruned_level_count:,} levels were close to the prior, "
            "and are pruned"
        )
    # The lowest of the draws' predictions estimates the quantile 1 / (draw_count + 1). The lower
    # bound of the interval is the quantile `TAIL_PROBABILITY`, which must not be below that.
    if model.has_posterior and TAIL_PROBABILITY * (draw_count + 1) < 1:
        text += ". The model has too few draws for a 90% interval: increase --draws or --sweeps"
    return text


def _describe_convergence(model: Model) -> str:
    training = model.training
    if training.r_hat is None:
        return "convergence unknown: too few sweeps to compute R-hat. Increase --sweeps"
    if training.converged:
        return f"converged (R-hat {training.r_hat:.2f})"
    # `link_mean_rate` is nonzero only for the presets with the Gaussian likelihood of Pan et al.
    # No higher --sweeps is suggested for them.
    if model.scorer.link_mean_rate:
        return (
            f"not converged (R-hat {training.r_hat:.2f}). "
            "This preset often overfits with more sweeps"
        )
    return (
        f"not converged (R-hat {training.r_hat:.2f}; expected below {R_HAT_THRESHOLD}). The model "
        f"is usable, and --sweeps {_SUGGESTED_SWEEP_FACTOR * training.sweep_count} may improve it"
    )
