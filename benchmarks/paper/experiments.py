"""Run the experiments of Pan et al., and report them as tables and plots.

They compare the sparse (SFM), Bayesian (BFM) and L2-regularized (FM) factorization machines.
`trials.PRESETS_BY_MODEL` defines the model names. In the plots, k is the rank, and a is the mean of
the hyperprior on the precision of the SFM's prior. A trial is one training run and its evaluation.
"""

from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from benchmarks.common import PROJECT_DIRECTORY
from benchmarks.paper.trials import (
    FEATURE_SETS,
    HIGH_CARDINALITY_FIELDS,
    PRESETS_BY_MODEL,
    SIMULATED_DATASETS,
    Trial,
    run_trial,
)

SEED_COUNT = 3
PUBLIC_DATASET_NAMES = ["avazu", "criteo", "ipinyou", "frappe"]
METRIC_TITLES = {"rmse": "RMSE", "logloss": "Log-loss", "auc": "AUC"}
BAYESIAN_MODELS = ["SFM", "BFM", "BFM, vague"]
COLUMN_TITLES_BY_MODEL = {
    "SFM": "SFM (`sfm-paper`)",
    "BFM": "BFM (`bfm`)",
    "BFM, vague": "BFM, vague",
    "FM": "FM (`fm`)",
    "Default": "Default (`sfm`)",
}
PLOT_DIRECTORY = PROJECT_DIRECTORY / "docs" / "images" / "paper"


class ParameterStudy(NamedTuple):
    """An experiment that plots each metric against one training parameter.

    Attributes:
        parameter: Name of the `Trial` field to vary.
        axis_label: Label of the horizontal axis.
        values: Values of the parameter.
        model_names: Models to plot.
        seed_count: Number of seeds. Each seed has its own line.
    """

    parameter: str
    axis_label: str
    values: list[int]
    model_names: list[str]
    seed_count: int = 1


PARAMETER_STUDIES = {
    "convergence": ParameterStudy(
        "sweep_count", "Sweeps", [5, 10, 25, 50, 100, 200, 400, 800], BAYESIAN_MODELS
    ),
    "rank": ParameterStudy("rank", "k", [1, 2, 4, 8, 16], BAYESIAN_MODELS),
    "hyperprior": ParameterStudy(
        "paper_a", "a", [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000], ["SFM"], seed_count=2
    ),
}
"""The studies, keyed by the name of their plot file."""


class TrialRunner:
    """Run trials in a process pool, and cache the results, because experiments share trials.

    Args:
        data_directory: Directory of the public click logs, which need not exist.
        pool: Executor that runs the trials.

    Attributes:
        dataset_names: Names of the available datasets.
    """

    def __init__(self, data_directory, pool):
        self._data_directory = data_directory
        self._pool = pool
        self._results = {}
        public_names = PUBLIC_DATASET_NAMES if data_directory.is_dir() else []
        self.dataset_names = [*public_names, *SIMULATED_DATASETS]

    def filter_available_datasets(self, dataset_names):
        """Return the items of `dataset_names` that are available."""
        return [name for name in dataset_names if name in self.dataset_names]

    def run_grid(self, dataset_names, model_names, seed_count, variants=({},)):
        """Run a trial for every combination of dataset, model, variant and seed.

        Args:
            dataset_names: Datasets to train on.
            model_names: Models to train.
            seed_count: Number of seeds, counting from 0.
            variants: Dictionaries that override `Trial` fields. The default overrides no field.

        Returns:
            `TrialResult`s, indexed as `results[dataset_name, model_name][variant_index][seed]`.
        """
        grids = {}
        for dataset_name, model_name in product(dataset_names, model_names):
            default_trial = Trial(self._data_directory, dataset_name, model_name)
            grids[dataset_name, model_name] = [
                [default_trial._replace(seed=seed, **variant) for seed in range(seed_count)]
                for variant in variants
            ]
        all_trials = [trial for grid in grids.values() for trials in grid for trial in trials]
        new_trials = [trial for trial in all_trials if trial not in self._results]
        self._results.update(zip(new_trials, self._pool.map(run_trial, new_trials), strict=True))
        return {
            key: [[self._results[trial] for trial in trials] for trials in grid]
            for key, grid in grids.items()
        }


def run_benchmark(data_directory):
    """Yield the rows of one table per metric, and write the plots to `PLOT_DIRECTORY`.

    Args:
        data_directory: Directory of the public click logs. If it does not exist, only simulated
            data is used.
    """
    if not data_directory.is_dir():
        print(f"Using only simulated click logs, because {data_directory} does not exist.\n")
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        runner = TrialRunner(data_directory, pool)
        yield from _compare_models(runner)
        for plot_name, study in PARAMETER_STUDIES.items():
            _save_figure(_plot_parameter_study(runner, study), plot_name)
        _save_figure(_plot_sparsity(runner), "sparsity")
        _save_figure(_plot_factor_histograms(runner), "parameters")
    print(f"The plots are in {PLOT_DIRECTORY}.")


def _compare_models(runner):
    """Yield one table per metric, with each model's mean over the seeds on each dataset.

    The last column is the largest difference between two seeds of the same model.
    """
    results = runner.run_grid(runner.dataset_names, PRESETS_BY_MODEL, SEED_COUNT)
    column_titles = [COLUMN_TITLES_BY_MODEL[model_name] for model_name in PRESETS_BY_MODEL]
    for metric, metric_title in METRIC_TITLES.items():
        yield metric_title, *column_titles, "Range between seeds"
        for dataset_name in runner.dataset_names:
            values_by_model = [
                _extract_metric(results[dataset_name, model_name], metric)
                for model_name in PRESETS_BY_MODEL
            ]
            means = [f"{values.mean():.4f}" for values in values_by_model]
            max_seed_range = max(map(np.ptp, values_by_model))
            yield dataset_name, *means, f"{max_seed_range:.4f}"
        yield ()  # End the table.


def _plot_parameter_study(runner, study):
    """Plot each metric against `study.parameter`, with one row of panels per plotted dataset."""
    dataset_names = runner.filter_available_datasets(["avazu", "simulated, 1%"])
    variants = [{study.parameter: value} for value in study.values]
    results = runner.run_grid(dataset_names, study.model_names, study.seed_count, variants)
    figure, panels = _create_figure(len(dataset_names), len(METRIC_TITLES))
    # With 6 or more values, skip some ticks, so that the tick labels do not overlap.
    ticks = study.values[:: 1 + len(study.values) // 6]
    panel_keys = product(dataset_names, METRIC_TITLES)
    for (dataset_name, metric), axes in zip(panel_keys, panels, strict=True):
        for model_name in study.model_names:
            values_by_seed = _extract_metric(results[dataset_name, model_name], metric).T
            for seed, metric_values in enumerate(values_by_seed):
                label = f"{model_name}, seed {seed}" if study.seed_count > 1 else model_name
                axes.plot(study.values, metric_values, "o-", markersize=3, label=label)
        title = f"{dataset_name}: {METRIC_TITLES[metric]}"
        axes.set(xscale="log", xlabel=study.axis_label, title=title)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.tick_params(which="minor", bottom=False, labelbottom=False)
        axes.ticklabel_format(axis="y", useOffset=False)
    return figure


def _plot_sparsity(runner):
    """Plot the mean AUC for each of `FEATURE_SETS`, with error bars for the range over seeds."""
    dataset_names = runner.filter_available_datasets(HIGH_CARDINALITY_FIELDS)
    model_names = [*BAYESIAN_MODELS, "FM"]
    variants = [{"feature_set": feature_set} for feature_set in FEATURE_SETS]
    results = runner.run_grid(dataset_names, model_names, SEED_COUNT, variants)
    figure, panels = _create_figure(row_count=1, column_count=len(dataset_names))
    x_positions = range(len(FEATURE_SETS))
    for dataset_name, axes in zip(dataset_names, panels, strict=True):
        for model_name in model_names:
            aucs = _extract_metric(results[dataset_name, model_name], "auc")
            mean_aucs = aucs.mean(axis=1)
            bar_lengths = np.abs([aucs.min(axis=1), aucs.max(axis=1)] - mean_aucs)
            axes.errorbar(
                x_positions,
                mean_aucs,
                bar_lengths,
                fmt="o-",
                markersize=3,
                capsize=3,
                label=model_name,
            )
        # `nonzero_fraction` is the same for every model and seed, so use the SFM's seed 0.
        nonzero_fractions = _extract_metric(results[dataset_name, "SFM"], "nonzero_fraction")[:, 0]
        axes.set_xticks(x_positions, [f"{fraction:.2%}" for fraction in nonzero_fractions])
        axes.set(xlabel="Non-zero features", title=f"{dataset_name}: AUC")
    return figure


def _plot_factor_histograms(runner):
    """Plot the distribution of the factors, with fitted Laplace and normal densities."""
    dataset_names = runner.filter_available_datasets(["ipinyou", "avazu", "simulated, 1%"])
    model_names = ["SFM", "BFM"]
    distributions = {"Fitted Laplace": stats.laplace, "Fitted normal": stats.norm}
    results = runner.run_grid(dataset_names, model_names, seed_count=1)
    figure, panels = _create_figure(len(model_names), len(dataset_names))
    panel_keys = product(model_names, dataset_names)
    for (model_name, dataset_name), axes in zip(panel_keys, panels, strict=True):
        [[result]] = results[dataset_name, model_name]  # There is one variant and one seed.
        factors = result.factors
        # 60 bins span five standard deviations on each side of 0.
        bin_edges = np.linspace(-5, 5, 61) * factors.std()
        densities, _ = np.histogram(factors, bin_edges, density=True)
        axes.stairs(densities, bin_edges, fill=True, color="silver")
        for label, distribution in distributions.items():
            fitted_densities = distribution.pdf(bin_edges, *distribution.fit(factors))
            axes.plot(bin_edges, fitted_densities, label=label)
        axes.set(title=f"{dataset_name}: {model_name}'s factors", yticks=[])
    return figure


def _extract_metric(result_grid, metric):
    """Return the `TrialResult` field named `metric` as an array of shape (variants, seeds)."""
    return np.array([[getattr(result, metric) for result in results] for results in result_grid])


def _create_figure(row_count, column_count):
    """Return a figure with a grid of axes, and a flat array of those axes in row-major order."""
    # The size is in inches. The height includes 0.4 inches for the legend.
    figure = Figure((3.3 * column_count, 2.5 * row_count + 0.4), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False).ravel()


def _save_figure(figure, plot_name):
    """Add the legend to `figure`, and write it to `PLOT_DIRECTORY` as an SVG file."""
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    # A fixed hash salt and no date make the file reproducible.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": plot_name}):
        figure.savefig(
            PLOT_DIRECTORY / f"{plot_name}.svg", metadata={"Date": None, "Creator": None}
        )
