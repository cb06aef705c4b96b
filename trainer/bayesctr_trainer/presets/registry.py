"""List the presets, with the function that fits each and the pipeline steps that it needs."""

from collections.abc import Callable
from dataclasses import dataclass

from bayesctr_common.errors import InputError
from bayesctr_trainer.options import DEFAULT_FFM_RANK, DEFAULT_RANK, TrainingOptions
from bayesctr_trainer.presets.context import FitResult, PresetContext
from bayesctr_trainer.presets.ensemble import fit_ensemble_sfm
from bayesctr_trainer.presets.gibbs_presets import fit_bfm, fit_fm, fit_sfm, fit_sfm_paper
from bayesctr_trainer.presets.point_estimates import fit_ffm_preset, fit_ftrl


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A model type that `--preset` selects: its fit function and its capabilities.

    Attributes:
        fit: Fits the model, given the context and the rank.
        default_rank: The rank if the training options specify none.
        uses_negative_sampling: Whether non-clicks are subsampled when clicks are rare.
        needs_sort_keys: Whether training needs the time order of the rows.
        is_stacked: Whether the model is a stacked ensemble. If so, `ensemble.fit_stack` runs before
            `fit`, trains the other base learners, and chooses the rank instead of `default_rank`.
        supports_pruning: Whether levels may be pruned. Pruning estimates a level's effect only from
            the draws, and the preset ffm stores its factors outside the draws.
        supports_spark: Whether the rows can be distributed over several processes.
    """

    fit: Callable[[PresetContext, int], FitResult]
    default_rank: int = DEFAULT_RANK
    uses_negative_sampling: bool = False
    needs_sort_keys: bool = False
    is_stacked: bool = False
    supports_pruning: bool = True
    supports_spark: bool = False


PRESETS = {
    "sfm": Preset(fit=fit_sfm, uses_negative_sampling=True, supports_spark=True),
    "best": Preset(
        fit=fit_ensemble_sfm, uses_negative_sampling=True, needs_sort_keys=True, is_stacked=True
    ),
    "sfm-paper": Preset(fit=fit_sfm_paper, supports_spark=True),
    "bfm": Preset(fit=fit_bfm, supports_spark=True),
    "fm": Preset(fit=fit_fm, needs_sort_keys=True, supports_spark=True),
    "ffm": Preset(
        fit=fit_ffm_preset,
        default_rank=DEFAULT_FFM_RANK,
        needs_sort_keys=True,
        supports_pruning=False,
    ),
    "ftrl": Preset(fit=fit_ftrl, default_rank=0, needs_sort_keys=True),
}
SPARK_PRESET_NAMES = tuple(name for name, preset in PRESETS.items() if preset.supports_spark)


def resolve_preset(options: TrainingOptions) -> Preset:
    """Look up `options.preset`, and check that the other options apply to it.

    Args:
        options: The training options.

    Returns:
        The preset.

    Raises:
        InputError: If the preset is unknown, if `rank` is positive for the preset ftrl, or if
            `paper_a` is set for a preset other than sfm-paper.
    """
    if not isinstance(options.preset, str) or options.preset not in PRESETS:
        raise InputError(f"preset is {options.preset!r}, expected one of {', '.join(PRESETS)}.")
    if options.preset == "ftrl" and options.rank:
        raise InputError(f"rank is {options.rank}, but the preset ftrl has no factors. Omit rank.")
    if options.paper_a is not None and options.preset != "sfm-paper":
        raise InputError(
            f"paper_a applies only to the preset sfm-paper, but preset is {options.preset!r}. "
            "Choose sfm-paper, or omit paper_a."
        )
    return PRESETS[options.preset]
