"""Train and evaluate one model configuration on one dataset, as a task for a process pool.

The models are the sparse (SFM), Bayesian (BFM) and L2-regularized (FM) factorization machines of
Pan et al., and bayesctr's default model.
"""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

import bayesctr
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD
from bayesctr_featurestore.spec.schema import Field
from bayesctr_featurestore.spec_inference.resolver import resolve_spec
from bayesctr_model.scoring.linear_link import LinearizedLink
from bayesctr_trainer.gibbs.paper_priors import NormalGammaPrior
from bayesctr_trainer.simulation import AdSimulator
from tests.support.data.public_datasets import PUBLIC_DATASETS

PRESETS_BY_MODEL = {
    "SFM": "sfm-paper",
    "BFM": "bfm",
    "BFM, vague": "bfm",
    "FM": "fm",
    "Default": "sfm",
}
"""The `--preset` of each model, keyed by the model's name in the plots.

"SFM" is the model as Pan et al. define it. "Default" is bayesctr's variant of the SFM, with a
logistic likelihood and one prior scale per field. "BFM, vague" is the BFM with `VAGUE_GAMMA_RATE`.
"""
PAPER_GAMMA_RATE = 1.0
"""The rate parameter of the gamma prior on the BFM's precision, as in Pan et al.

A rate of 1 limits the sampled precision, which keeps the variance of the factors high.
"""
VAGUE_GAMMA_RATE = 1e-6
"""The gamma rate for "BFM, vague": so low that the data determines the variance of the factors."""

SIMULATED_DATASETS = {"simulated, 1%": (0.01, 200_000), "simulated, 5%": (0.05, 50_000)}
"""The click rate and the number of training rows of each simulated dataset."""
SIMULATED_TEST_ROW_COUNT = 200_000

FEATURE_SETS = ("reduced", "original", "crossed")
"""The feature sets of the sparsity experiment, from the densest to the sparsest.

"original" is the inferred spec. "reduced" omits the `HIGH_CARDINALITY_FIELDS`, and "crossed" adds
their crosses with the `CROSS_PARTNER_FIELDS`.
"""
HIGH_CARDINALITY_FIELDS = {
    "ipinyou": ["IP", "city", "slotid"],
    "avazu": ["device_ip", "device_id", "device_model"],
    "simulated, 1%": ["site", "ad", "segment"],
}
"""The three fields with the most levels, for each dataset of the sparsity experiment."""
CROSS_PARTNER_FIELDS = {
    "ipinyou": ["hour", "weekday"],
    "avazu": ["C17", "site_id"],
    "simulated, 1%": ["country", "position"],
}

_MAX_FACTOR_VALUE_COUNT = 200_000


class Trial(NamedTuple):
    """The configuration of one training run.

    Attributes:
        data_directory: Directory of the public click logs.
        dataset_name: Key of `PUBLIC_DATASETS` or of `SIMULATED_DATASETS`.
        model_name: Key of `PRESETS_BY_MODEL`.
        seed: Seed of the training run.
        sweep_count: Number of Gibbs sweeps. The model "FM" ignores it, and uses early stopping.
        rank: Number of factors per level, which is k in Pan et al.
        paper_a: Mean of the SFM's hyperprior (a in Pan et al.), or None for the default.
        feature_set: Item of `FEATURE_SETS`.
    """

    data_directory: Path
    dataset_name: str
    model_name: str
    seed: int = 0
    sweep_count: int = 300
    rank: int = 8
    paper_a: float | None = None
    feature_set: str = "original"


class TrialResult(NamedTuple):
    """The outcome of one training run.

    Attributes:
        rmse: Root mean squared error on the test rows.
        logloss: Log-loss on the test rows.
        auc: Area under the ROC curve on the test rows.
        nonzero_fraction: Fraction of a one-hot encoded row that is nonzero, which is the
            field count divided by the level count.
        factors: Up to `_MAX_FACTOR_VALUE_COUNT` factor values from the first draw, rescaled to
            predict the 0/1 label instead of a logit, as in Pan et al.
    """

    rmse: float
    logloss: float
    auc: float
    nonzero_fraction: float
    factors: np.ndarray


def run_trial(trial):
    """Train the model that `trial` describes on one thread, and return its `TrialResult`."""
    # The gamma rate is not a training option, so set it for this worker process on every trial.
    is_vague = trial.model_name == "BFM, vague"
    NormalGammaPrior.rate = VAGUE_GAMMA_RATE if is_vague else PAPER_GAMMA_RATE

    train_source, test_source = _load_split(trial.data_directory, trial.dataset_name)
    with tempfile.TemporaryDirectory() as directory:
        spec_path = Path(directory, "spec.toml")
        spec_path.write_text(_build_spec(trial, train_source).to_toml())
        model = bayesctr.train(
            train_source,
            spec=spec_path,
            preset=PRESETS_BY_MODEL[trial.model_name],
            rank=trial.rank,
            sweeps=None if trial.model_name == "FM" else trial.sweep_count,
            paper_a=trial.paper_a,
            seed=trial.seed,
            prune=0,
            threads=1,
            progress=False,
        )
    metrics = model.evaluate(test_source)
    return TrialResult(
        rmse=metrics["rmse"],
        logloss=metrics["logloss"],
        auc=metrics["auc"],
        nonzero_fraction=len(model._model.spec.fields) / model._model.level_count,
        factors=_extract_factors(model._model, trial.rank)[:_MAX_FACTOR_VALUE_COUNT],
    )


@cache
def _load_split(data_directory, dataset_name):
    """Return the training rows and the test rows, as DataFrames or as paths."""
    if dataset_name in SIMULATED_DATASETS:
        click_rate, row_count = SIMULATED_DATASETS[dataset_name]
        simulator = AdSimulator(click_rate)
        return (
            simulator.simulate_impressions(np.random.default_rng(0), row_count),
            simulator.simulate_impressions(np.random.default_rng(1), SIMULATED_TEST_ROW_COUNT),
        )
    public_dataset = PUBLIC_DATASETS[dataset_name]
    return (
        public_dataset.get_train_paths(data_directory),
        public_dataset.get_test_path(data_directory),
    )


def _build_spec(trial, train_source):
    """Infer the spec from the training rows, and apply the trial's feature set."""
    ignored_columns = []
    if trial.feature_set == "reduced":
        ignored_columns = HIGH_CARDINALITY_FIELDS[trial.dataset_name]
    spec = resolve_spec(Dataset(train_source), spec=None, label=None, ignore=ignored_columns).spec
    if trial.feature_set != "crossed":
        return spec
    crosses = [
        Field(f"{field_name} × {partner_name}", "cross", of=(field_name, partner_name))
        for field_name in HIGH_CARDINALITY_FIELDS[trial.dataset_name]
        for partner_name in CROSS_PARTNER_FIELDS[trial.dataset_name]
    ]
    return msgspec.structs.replace(spec, fields=(*spec.fields, *crosses))


def _extract_factors(model, rank):
    """Return the first draw's factors, on the scale of Pan et al., as a flat array.

    The fallback levels are excluded.
    """
    posterior = model.posterior
    fallback_level_count = FALLBACK_LEVELS_PER_FIELD * len(model.spec.fields)
    # `parameters` is indexed by level id, coordinate and draw. The fallback levels have the lowest
    # ids. Coordinate 0 of a level is its weight, and the other coordinates are its factors.
    quantized_factors = posterior.parameters[fallback_level_count:, 1:, 0]
    quantization_steps = posterior.quantization_steps[fallback_level_count:, None]
    # The model stores parameters that predict a logit, but those of Pan et al. predict the label.
    paper_scales = LinearizedLink(model.scorer.link_mean_rate).get_coordinate_scales(rank)[1:]
    return (quantized_factors * quantization_steps * paper_scales).ravel()
