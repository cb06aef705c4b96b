"""Measure interval coverage and calibration on simulated click logs with known true CTRs.

Coverage is the fraction of true CTRs that are within the 90% credible interval. Calibration is the
ratio of predicted to expected clicks, divided by the training set's ratio of observed to expected
clicks to remove its sampling noise. The interval width is reported only for the scenario that tests
on unseen sites, whose median width should exceed the median over all test rows.
"""

from tests.support.data.calibration_scenarios import CALIBRATION_SCENARIOS, measure_calibration

SEEDS = (1, 2, 3)


def run_benchmark():
    """Yield the rows of the result table. Each cell lists one value per seed."""
    yield "Training data", "Coverage", "Calibration", "Interval width relative to all rows"
    for scenario_name, scenario in CALIBRATION_SCENARIOS.items():
        results = [measure_calibration(scenario, seed) for seed in SEEDS]
        width_ratios = ", ".join(f"{result.width_ratio:.2f}" for result in results)
        yield (
            scenario_name,
            ", ".join(f"{result.coverage:.1%}" for result in results),
            ", ".join(f"{result.calibration:.3f}" for result in results),
            width_ratios if scenario.has_unseen_sites else "",
        )
