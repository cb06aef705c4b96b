"""Measure how online learning changes credible intervals, on simulated traffic with known CTRs.

New ads are absent from the training data. Their `std` is compared before and after online learning.
The new-ad columns include only ads whose mean true CTR is at least 2%.
Coverage is the fraction of true CTRs that are within the 90% credible interval, and calibration is
the ratio of predicted to true clicks.
"""

from tests.support.online.online_simulation import simulate_online_learning

TRAINING_ROW_COUNTS = (200_000, 1_000_000)
SEEDS = (1, 2, 3, 4, 5)
SWEEP_COUNT = 400


def run_benchmark():
    """Yield the rows of the result table. Each cell lists one value per seed."""
    yield (
        "Training rows",
        "New ads' `std`, after ÷ before",
        "New ads' coverage",
        "Overall coverage",
        "Overall calibration",
    )
    for row_count in TRAINING_ROW_COUNTS:
        results = [simulate_online_learning(row_count, seed, sweeps=SWEEP_COUNT) for seed in SEEDS]
        yield (
            f"{row_count:,}",
            ", ".join(f"{result.std_ratio:.2f}" for result in results),
            ", ".join(f"{result.new_ad_coverage:.1%}" for result in results),
            ", ".join(f"{result.coverage:.1%}" for result in results),
            ", ".join(f"{result.calibration:.3f}" for result in results),
        )
