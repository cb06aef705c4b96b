"""Define `demo` and `simulate`, which generate data, and `contest`, the Avazu contest solution."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option
lazy import polars as pl

from bayesctr import defaults
from bayesctr.cli.parameters import PortOption, SeedOption
lazy from bayesctr.demo.runner import run_demo
lazy from bayesctr.formatting.progress_bar import show_progress_bar
lazy from bayesctr.formatting.terminal import format_count
lazy from bayesctr_common.files import check_output_path
lazy from bayesctr_featurestore.datasets.dataset import Dataset
lazy from bayesctr_featurestore.formats.writers import write_frames
lazy from bayesctr_trainer.avazu_contest.ensemble import combine_predictions, predict_base_learners
lazy from bayesctr_trainer.avazu_contest.features import read_contest_data
lazy from bayesctr_trainer.simulation import AdSimulator


def start_demo(
    duration_seconds: Annotated[
        float | None,
        Option(
            "--seconds",
            min=0,
            help="Seconds for which the simulated bidder sends traffic. Default: until Ctrl-C.",
        ),
    ] = None,
    port: PortOption = defaults.PORT,
) -> None:
    """Run an end-to-end demo on simulated traffic.

    The demo simulates a click log, trains and serves a model, and learns online from a simulated
    bidder. It uses a temporary directory, and does not modify your Redis or your models.
    """
    run_demo(port, duration_seconds)


def simulate_log(
    row_count: Annotated[int, Option("--rows", min=1, help="Number of impressions to simulate.")],
    output_path: Annotated[
        Path,
        Option(
            "--out",
            metavar="FILE",
            help="File to write. Its extension selects the format: .csv, .tsv, either of those "
            "with .gz, or .parquet.",
        ),
    ],
    seed: SeedOption = defaults.SEED,
    click_rate: Annotated[
        float,
        Option("--click-rate", min=1e-6, max=0.5, help="Mean click rate of the simulated traffic."),
    ] = defaults.SIMULATED_CLICK_RATE,
) -> None:
    """Write a synthetic click log with known click rates.

    The column true_ctr has the click probability of each row. Files with different seeds and the
    same --click-rate have different rows from the same distribution, so one can be the training set
    and another the test set.
    """
    write_frames(AdSimulator(click_rate).simulate_batches(row_count, seed), output_path)


def run_contest(
    train_path: Annotated[
        str, Argument(metavar="TRAIN", help="Labeled click log with the Avazu dataset's columns.")
    ],
    test_path: Annotated[
        str,
        Argument(metavar="TEST", help="Rows to predict, with an id and TRAIN's feature columns."),
    ],
    output_path: Annotated[
        Path,
        Option("--out", metavar="FILE", help="File to write, with the columns id and click."),
    ],
    seed: SeedOption = defaults.SEED,
) -> None:
    """Run the fifth-place solution of the Avazu contest.

    Trains the ensemble of Efimov (2015) on TRAIN, and writes the id and the predicted click rate of
    each row of TEST. No model file is written.
    """
    train_dataset = Dataset(train_path)
    test_dataset = Dataset(test_path)
    input_paths = [*train_dataset.local_paths, *test_dataset.local_paths]
    check_output_path(output_path, input_paths, "--out")
    with show_progress_bar() as progress:
        contest_data = read_contest_data(train_dataset, test_dataset, seed, progress)
        click_rates = combine_predictions(predict_base_learners(contest_data, seed, progress))
    submission = pl.DataFrame({"id": contest_data.test_ids, "click": click_rates.astype("float32")})
    write_frames([submission], output_path)
    print(f"Wrote {format_count(len(click_rates), 'prediction')} to {output_path}")
