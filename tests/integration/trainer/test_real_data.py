"""Test training on samples of public click logs, which cannot be distributed with the project."""

import json
from statistics import mean

import polars as pl
import pytest

import bayesctr
from bayesctr_featurestore.spec.schema import read_spec
from tests.support.data.contest_losses import measure_contest_losses
from tests.support.data.full_splits import FULL_SPLITS, evaluate_full_splits
from tests.support.data.public_datasets import (
    DEFAULT_DATA_DIRECTORY,
    PUBLIC_DATASETS,
    measure_test_logloss,
)

pytestmark = pytest.mark.skipif(
    not DEFAULT_DATA_DIRECTORY.is_dir(),
    reason=f"no samples of public click logs in {DEFAULT_DATA_DIRECTORY}",
)

SWEEP_COUNT = 30
MAX_LOGLOSS_WITH_ONLINE_LEARNING = 0.4275
"""Upper bound on the log-loss of `bayesctr replay --learn` on "avazu, nine days later"."""
THIRD_PARTY_DIRECTORY = DEFAULT_DATA_DIRECTORY / "as-saved"
"""Samples of the public datasets, in the file formats in which other projects distribute them."""
MIN_THIRD_PARTY_ROW_COUNT = 199
"""Lower bound on the number of rows of each file in `THIRD_PARTY_DIRECTORY`."""
HEADER_PREFIX_BYTES = 99
"""Number of leading bytes of a file that are searched for a column name, to detect a header."""
OPENRTB_REQUEST_COUNT = 28
"""Number of sample bid requests in the `openrtb` directory."""


def train_model(relative_path, **options):
    """Train for `SWEEP_COUNT` sweeps on a file in `DEFAULT_DATA_DIRECTORY`."""
    path = DEFAULT_DATA_DIRECTORY / relative_path
    return bayesctr.train(path, sweeps=SWEEP_COUNT, progress=False, **options)


def read_dataset_split(spec_name, split_name):
    """Read the "train" or "test" split of a public dataset, with all values as text."""
    extension, separator = ("csv", ",") if spec_name == "avazu" else ("tsv", "\t")
    options = {"separator": separator, "infer_schema": False}
    if spec_name == "criteo":
        column_names = ["Label", *read_spec(spec_name).columns[1:]]
        options |= {"has_header": False, "new_columns": column_names}
    path = DEFAULT_DATA_DIRECTORY / spec_name / f"{split_name}.{extension}.gz"
    return pl.read_csv(path, **options)


@pytest.mark.parametrize("name", [pytest.param("criteo", marks=pytest.mark.slow), "ipinyou"])
def test_default_preset_meets_logloss_target(name):
    """Test the two datasets with the smallest gap between test log-loss and `max_logloss`.

    `make bench ARGS=accuracy` covers all datasets.
    """
    dataset = PUBLIC_DATASETS[name]
    assert measure_test_logloss(dataset, DEFAULT_DATA_DIRECTORY, seed=0) <= dataset.max_logloss


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avazu", "frappe"])
def test_best_preset_meets_logloss_target(name):
    """Test only two datasets, so that the result does not depend on the seed.

    On the other datasets, the gap between test log-loss and `max_ensemble_logloss` is smaller than
    the variation between seeds.
    """
    dataset = PUBLIC_DATASETS[name]
    logloss = measure_test_logloss(dataset, DEFAULT_DATA_DIRECTORY, preset="best")
    assert logloss <= dataset.max_ensemble_logloss


def test_contest_ensemble_meets_logloss_target_of_default_preset():
    dataset = PUBLIC_DATASETS["avazu"]
    *base_learner_losses, ensemble_loss = measure_contest_losses(dataset, DEFAULT_DATA_DIRECTORY)
    assert ensemble_loss < mean(base_learner_losses)
    assert ensemble_loss < dataset.max_logloss


def test_full_split_benchmark_reads_each_directory_layout(tmp_path):
    for directory_pattern, (spec_name, train_file, test_file) in FULL_SPLITS.items():
        # The wildcard stands for an iPinYou advertiser id.
        directory = tmp_path / directory_pattern.replace("*", "2997")
        directory.mkdir(parents=True)
        for split_name, file_name in (("train", train_file), ("test", test_file)):
            separator = "," if file_name.endswith(".csv") else "\t"
            read_dataset_split(spec_name, split_name).write_csv(
                directory / file_name, separator=separator
            )

    header, *table_rows = evaluate_full_splits(tmp_path, "ftrl")

    results = [dict(zip(header, table_row, strict=True)) for table_row in table_rows]
    assert [result["Split"] for result in results] == ["Avazu_x4", "Criteo_x4", "ipinyou/2997"]
    # "Constant" is the log-loss of predicting the same click rate for every row.
    assert all(float(result["`ftrl`"]) < float(result["Constant"]) for result in results)


@pytest.mark.slow
def test_replay_of_later_avazu_log_meets_logloss_targets_with_and_without_online_learning(cli):
    dataset = PUBLIC_DATASETS["avazu, nine days later"]
    test_path = DEFAULT_DATA_DIRECTORY / dataset.test_file
    cli.run("train", *(DEFAULT_DATA_DIRECTORY / name for name in dataset.train_files))
    with cli.run_server("up", "--model", "model.safetensors") as client:
        command = ("replay", test_path, "--url", client.base_url, "--json")
        assert json.loads(cli.run(*command))["logloss"] <= dataset.max_logloss
        online_logloss = json.loads(cli.run(*command, "--learn"))["logloss"]
        assert online_logloss <= MAX_LOGLOSS_WITH_ONLINE_LEARNING


@pytest.mark.parametrize("uses_builtin_spec", [False, True])
@pytest.mark.parametrize("name", ["avazu", "criteo"])
def test_predict_reads_third_party_copies_or_reports_incompatible_format(name, uses_builtin_spec):
    model = train_model(
        PUBLIC_DATASETS[name].train_files[0], spec=name if uses_builtin_spec else None
    )
    for path in sorted(THIRD_PARTY_DIRECTORY.glob(f"{name}*")):
        if path.suffix == ".libffm":
            with pytest.raises(ValueError, match="libffm's numbered fields"):
                model.predict(path)
        elif (
            name == "criteo"
            and not uses_builtin_spec
            and b"I1" in path.read_bytes()[:HEADER_PREFIX_BYTES]
        ):
            # This copy has a header (I1 is a column name), but the training file had no header.
            with pytest.raises(ValueError, match='no column "column_2"'):
                model.predict(path)
        else:
            probabilities = model.predict(path)["ctr"]
            assert len(probabilities) >= MIN_THIRD_PARTY_ROW_COUNT
            assert 0.1 < probabilities.mean() < 0.35
            assert probabilities.std() > 0.03


def test_spec_inference_detects_multivalued_user_tags():
    model = train_model("ipinyou/tags_train.tsv.gz")
    fields = {field.name: field for field in model._model.spec.fields}
    assert fields["UserTag"].separator == ","
    # BidID is a row id, and PayingPrice is not known at bid time.
    assert "BidID" not in fields
    assert "PayingPrice" not in fields
    metrics = model.evaluate(DEFAULT_DATA_DIRECTORY / "ipinyou/tags_test.tsv.gz")
    assert metrics["logloss"] < metrics["baseline_logloss"]


def test_train_joins_item_table_of_open_bandit_dataset(cli):
    click_log_path = DEFAULT_DATA_DIRECTORY / "obd/log.csv.gz"
    item_table_path = DEFAULT_DATA_DIRECTORY / "obd/items.csv.gz"
    output = cli.run("train", click_log_path, "--table", item_table_path, "--sweeps", 60)
    assert "(joined on item_id)" in output
    metrics = json.loads(cli.run("evaluate", "model.safetensors", click_log_path, "--json"))
    assert metrics["calibration"] == pytest.approx(1, abs=0.25)


def test_service_predicts_every_openrtb_bid_request(cli):
    paths = sorted(DEFAULT_DATA_DIRECTORY.glob("openrtb/*.json"))
    requests = [json.loads(path.read_text()) for path in paths]
    # Label every third request as clicked, and repeat the requests to form a click log.
    rows = [request | {"click": index % 3 == 0} for index, request in enumerate(requests)] * 5
    (cli.directory / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli.run("train", "log.jsonl", "--spec", "openrtb", "--sweeps", 50)
    expected = bayesctr.load(cli.directory / "model.safetensors").predict(paths)["ctr"]

    with cli.run_server("serve", "--model", "model.safetensors") as client:
        responses = [client.post("/predict", json={"context": request}) for request in requests]

    actual = [response.json()["predictions"][0]["ctr"] for response in responses]
    assert actual == pytest.approx(expected, rel=1e-4)
    assert len(responses) == OPENRTB_REQUEST_COUNT
