"""Compare two bidders that select ads differently while new ads arrive.

In every auction, the greedy bidder shows the ad with the highest `ctr`, and the Thompson sampling
bidder shows the ad with the highest `sample`. Both learn online after each round of
`AUCTIONS_PER_ROUND` auctions. The results are expected clicks: the sum of the true CTRs of the
displayed ads. An ad number is the integer in a simulated ad's name, such as 7 in "ad-7".
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import bayesctr
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_model.scoring.posterior_summary import PREDICTION_COLUMNS
from bayesctr_trainer.batch_prediction import iter_feature_chunks
from bayesctr_trainer.simulation import AD_COUNT, AD_NUMBER, AdSimulator
from benchmarks.common import PROJECT_DIRECTORY
from tests.support.online.online_simulation import apply_feedback, create_updater_for_model

SEED_COUNT = 48
ROUND_COUNT = 400
AUCTIONS_PER_ROUND = 500
ROUNDS_PER_NEW_AD = 20
EXISTING_AD_COUNT = 3
FIRST_NEW_AD_NUMBER = AD_COUNT - 50
"""The ad number of the first new ad. Training excludes the rows of this and all higher numbers."""
SELECTION_COLUMNS = ("ctr", "sample")
"""The prediction columns by which the greedy bidder and the Thompson sampling bidder select."""
PLOT_PATH = PROJECT_DIRECTORY / "docs" / "images" / "exploration.svg"

_RANKING_AUCTION_COUNT = 2000
"""The number of auctions over which an ad's true CTR is averaged to select the existing ads."""
_ROUNDS_PER_PLOT_POINT = 20


class Scenario(NamedTuple):
    """The conditions of one simulation.

    Attributes:
        training_row_count: Number of simulated rows, before the new ads' rows are removed.
        existing_ad_pool_size: Number of trained ads from which the `EXISTING_AD_COUNT` with the
            highest true CTR are selected. The selected ads are candidates in every round.
        new_ad_count: Number of new ads. One arrives every `ROUNDS_PER_NEW_AD` rounds, from round 0.
        use_modal_context: Whether each categorical context field has its most frequent value in
            every auction, which simulates one ad placement. Otherwise the contexts are random.
    """

    training_row_count: int
    existing_ad_pool_size: int
    new_ad_count: int
    use_modal_context: bool = False


SCENARIOS = {
    "Fixed context, 10 new ads": Scenario(
        1_000_000, existing_ad_pool_size=10, new_ad_count=10, use_modal_context=True
    ),
    "Random contexts, 10 new ads": Scenario(1_000_000, existing_ad_pool_size=10, new_ad_count=10),
    "Random contexts, 20 new ads": Scenario(1_000_000, existing_ad_pool_size=3, new_ad_count=20),
    "Random contexts, 10 new ads, 200K rows": Scenario(
        200_000, existing_ad_pool_size=10, new_ad_count=10
    ),
}


def run_benchmark():
    """Write the plot to `PLOT_PATH`, and yield the rows of the result table."""
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        # The shape is (seeds, scenarios, bidders, rounds).
        expected_clicks = np.array(list(pool.map(_simulate_all_scenarios, range(SEED_COUNT))))
    # Both arrays have the shape (scenarios, seeds, rounds).
    greedy_clicks, thompson_clicks = expected_clicks.transpose(2, 1, 0, 3)
    _save_plot(np.cumsum(thompson_clicks - greedy_clicks, axis=2))

    yield (
        "Scenario",
        "Clicks with `ctr`",
        "Clicks with `sample`",
        "Gain ± standard error",
        "Simulations in which `sample` wins",
    )
    for scenario_name, greedy_totals, thompson_totals in zip(
        SCENARIOS, greedy_clicks.sum(axis=2), thompson_clicks.sum(axis=2), strict=True
    ):
        relative_gains = thompson_totals / greedy_totals - 1
        standard_error = relative_gains.std(ddof=1) / SEED_COUNT**0.5
        yield (
            scenario_name,
            f"{greedy_totals.mean():,.0f}",
            f"{thompson_totals.mean():,.0f}",
            f"{relative_gains.mean():.1%} ± {standard_error:.1%}",
            f"{(relative_gains > 0).sum()} of {SEED_COUNT}",
        )


def _simulate_all_scenarios(seed):
    """Return the expected clicks for one `seed`, shape (scenarios, bidders, rounds)."""
    simulator = AdSimulator(click_rate=0.05, seed=seed)
    models_by_row_count = {}
    for row_count in {scenario.training_row_count for scenario in SCENARIOS.values()}:
        impressions = simulator.simulate_impressions(np.random.default_rng(seed), row_count)
        click_log = impressions.filter(AD_NUMBER < FIRST_NEW_AD_NUMBER)
        trained_model = bayesctr.train(click_log, sweeps=200, threads=1, progress=False)
        models_by_row_count[row_count] = trained_model._model
    return [
        _simulate_bidders(
            models_by_row_count[scenario.training_row_count], simulator, scenario, seed
        )
        for scenario in SCENARIOS.values()
    ]


def _simulate_bidders(model, simulator, scenario, seed):
    """Return the expected clicks of both bidders in the same auctions, shape (bidders, rounds)."""
    # Appending 2 to `seed` makes `rng` independent of the simulator's and the training rows' RNGs.
    rng = np.random.default_rng([seed, 2])
    expected_clicks = np.zeros((len(SELECTION_COLUMNS), ROUND_COUNT))
    updaters = [create_updater_for_model(model) for _ in SELECTION_COLUMNS]
    existing_ad_numbers = _select_existing_ads(simulator, rng, scenario)
    for round_index in range(ROUND_COUNT):
        new_ad_count = min(1 + round_index // ROUNDS_PER_NEW_AD, scenario.new_ad_count)
        ad_numbers = [
            *existing_ad_numbers,
            *range(FIRST_NEW_AD_NUMBER, FIRST_NEW_AD_NUMBER + new_ad_count),
        ]
        # Each auction has one consecutive row for each ad.
        rows = simulator.simulate_auctions(
            rng, np.tile(ad_numbers, (AUCTIONS_PER_ROUND, 1)), scenario.use_modal_context
        )
        # Select the draw for Thompson sampling. The model takes this index modulo its draw count.
        draw_index = int(rng.integers(2**31))
        (batch,) = Dataset(rows).read_batches()
        feature_chunks = list(iter_feature_chunks(model, batch))
        for bidder_index, updater in enumerate(updaters):
            selection_scores = _predict_column(
                updater.model, feature_chunks, SELECTION_COLUMNS[bidder_index], draw_index
            )
            scores_by_auction = selection_scores.reshape(AUCTIONS_PER_ROUND, len(ad_numbers))
            winner_indices = scores_by_auction.argmax(axis=1)
            impressions = rows[np.arange(AUCTIONS_PER_ROUND) * len(ad_numbers) + winner_indices]
            apply_feedback(updater, rng, impressions)
            expected_clicks[bidder_index, round_index] = impressions["true_ctr"].sum()
    return expected_clicks


def _select_existing_ads(simulator, rng, scenario):
    """Return the sorted ad numbers of the `EXISTING_AD_COUNT` ads with the highest true CTRs.

    They are selected from the ad numbers 1 to `scenario.existing_ad_pool_size`.
    """
    pool_ad_numbers = np.arange(1, scenario.existing_ad_pool_size + 1)
    rows = simulator.simulate_auctions(
        rng, np.tile(pool_ad_numbers, (_RANKING_AUCTION_COUNT, 1)), scenario.use_modal_context
    )
    mean_true_ctrs = rows["true_ctr"].to_numpy().reshape(_RANKING_AUCTION_COUNT, -1).mean(axis=0)
    return np.sort(pool_ad_numbers[mean_true_ctrs.argsort()[-EXISTING_AD_COUNT:]])


def _predict_column(model, feature_chunks, column_name, draw_index):
    """Return the prediction column `column_name` for all rows.

    `draw_index`, modulo the model's draw count, selects the draw for the `sample` column.
    """
    column_index = PREDICTION_COLUMNS.index(column_name)
    chunk_predictions = [
        model.predict_features(features, row_slice.stop - row_slice.start, draw_index)
        for features, row_slice in feature_chunks
    ]
    return np.concatenate([predictions[column_index] for predictions in chunk_predictions])


def _save_plot(cumulative_gains):
    """Plot `cumulative_gains`, and write the plot to `PLOT_PATH`.

    Args:
        cumulative_gains: The Thompson sampling bidder's expected clicks minus the greedy bidder's,
            summed up to each round, shape (scenarios, seeds, rounds).
    """
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, 2, sharey=True)
    round_indices = np.arange(_ROUNDS_PER_PLOT_POINT - 1, ROUND_COUNT, _ROUNDS_PER_PLOT_POINT)
    auction_thousands = AUCTIONS_PER_ROUND * (round_indices + 1) / 1000
    plotted_gains = cumulative_gains[..., round_indices]
    for axes, scenario_name, gains in zip(panels.flat, SCENARIOS, plotted_gains, strict=True):
        mean_gains = gains.mean(axis=0)
        axes.plot(auction_thousands, gains.T, color="tab:blue", alpha=0.2, linewidth=0.8)
        axes.plot(auction_thousands, mean_gains, color="tab:orange", linewidth=2.5, label="Mean")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(title=scenario_name)
    panels[0, 0].legend()
    figure.supxlabel("Thousands of auctions")
    figure.supylabel("Cumulative gain in expected clicks")
    figure.suptitle(f"Selecting by sample instead of by ctr, in {SEED_COUNT} simulations")
    # A fixed hash salt and no date make the file reproducible.
    with matplotlib.rc_context({"svg.hashsalt": "bayesctr", "svg.fonttype": "none"}):
        figure.savefig(PLOT_PATH, metadata={"Date": None, "Creator": None})
