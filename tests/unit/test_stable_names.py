"""Check stored and public names against literals, so that renaming code cannot change them.

A failure here means that existing data or clients would break: fix the code, not the literal.
"""

import json
import re
from unittest.mock import MagicMock

import msgspec
import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import typer

import bayesctr
from bayesctr.cli.main import app
from bayesctr.settings import Settings, read_settings
from bayesctr_common.errors import InputError
from bayesctr_featurestore.archive.exclusions import Exclusion
from bayesctr_featurestore.archive_columns import RESERVED_COLUMNS
from bayesctr_featurestore.online_store import (
    entity_tables,
    feedback_status,
    feedback_stream,
    learner_scripts,
    learner_state,
    model_registry,
    registry_scripts,
    time_series,
    update_subscriber,
)
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.redis_client.lua_script import LuaScript
from bayesctr_featurestore.spec.schema import Spec
from bayesctr_model import serialization
from bayesctr_model.metrics import Metrics
from bayesctr_service.app import ServiceApp
from bayesctr_service.metrics import prometheus
from bayesctr_trainer.evaluation.comparison import (
    Comparison,
    ComparisonResult,
    MetricDifference,
    SliceResult,
)
from bayesctr_trainer.evaluation.predictors import Predictor
from bayesctr_trainer.gibbs.checkpoints import _Progress
from bayesctr_trainer.online.click_joiner import JoinState
from tests.fixtures import ARCHIVE_DIRECTORY, MODEL_PATHS

TOTALS_JSON = """{"predictions": 1, "events": 2, "impressions": 3, "clicks": 4,
    "predicted_clicks": 5.5, "loss": 6.5, "squared_loss": 7.5}"""
JOIN_COUNTS_JSON = """{"read": 11, "waiting": 12, "duplicates": 13, "unmatched_clicks": 14,
    "late_clicks": 15, "expired": 16, "damaged": 17, "clicks_have_stopped": true}"""
# An example JSON document for each stored type.
STORED_DOCUMENTS = {
    model_registry.VersionRecord: """{"upload": "a", "size": 1, "chunks": 2, "sha256": "b",
        "published_at": 3.5, "note": "c", "replaces": 4, "verdict": "d", "is_refused": true}""",
    feedback_status.JoinCounts: JOIN_COUNTS_JSON,
    feedback_status.LearningCounts: """{"learned_impressions": 1, "learned_clicks": 2,
        "skipped_impressions": 3, "skipped_clicks": 4, "excluded": 5, "counted_through": 6,
        "is_behind": true, "refusal": "a", "recent": [7.5, 8.5, 9.5, 10.5]}""",
    JoinState: f"""{{"head": 1, "tail": 2, "horizon": 3, "joined": 4, "began": 5,
        "counts": {JOIN_COUNTS_JSON}, "feed": {{"impressions": 21, "clicks": 22, "unclicked": 23,
        "unclicked_since": 24, "gaps": [[25, 26]]}}, "draft": ["a", [6, 7, 8]], "archive": "b"}}""",
    # `JoinCommit` and `ModelCommit` are not stored, but a Lua script reads their fields by name.
    learner_state.JoinCommit: """{"state_json": "a", "counts_json": "b", "read_cursor": "1",
        "release_cursor": "2", "retention_cutoff": "3", "freed_bytes": 4, "is_archived": true}""",
    learner_state.ModelCommit: f"""{{"counts_json": "a", "totals": {TOTALS_JSON}, "version": "11",
        "epoch": "b", "revision": 12, "watermark": "13", "completes_switch": true,
        "snapshot_part_count": 14}}""",
    time_series.Period: f"""{{"start": 11, "sums": {TOTALS_JSON}}}""",
    time_series.VersionSwitch: """{"version": 1, "time": 2}""",
    Exclusion: """{"start": 1, "end": 2, "where": {"a": "b"}}""",
    _Progress: """{"losses": [1.5], "snapshots": {"a": {"bias": 2.5, "means": [3.5],
        "variances": [[4.5]], "scales": [[5.5]], "multipliers": [6.5]}}}""",
    Spec: """{"label": "y", "fields": [
        {"name": "a", "kind": "category", "separator": "|", "required": true},
        {"name": "b", "kind": "distinct", "of": ["c"], "values": ["d"]},
        {"name": "e", "kind": "likelihood", "of": ["f"], "alpha": 1.5}],
        "columns": ["g"], "tables": [{"key": "h", "columns": ["i"], "file": "j"}]}""",
}
# From here on, a string of several words is a space-separated list of names.
# Each array in a model file is named COMPONENT.NAME.
MODEL_ARRAY_NAMES_BY_COMPONENT = {
    "vocabulary": "slot_keys slot_levels bin_edges bin_offsets",
    "sfm": "bias parameters steps fallback_variances absorbed",
    "statistics": "ids lengths keys values",
    "tables": "ids lengths keys values",
    "importance": "effects levels",
    "mixing": "weights is_novel",
    "embeddings": "rows weights fields vectors slots",
    "tallies": "table crosses field_columns is_number",
    "oblivious": "features thresholds leaves",
    "branching": "features thresholds leaves",
}
TRAINING_KEYS = """rows clicks sampled_rows seed chains sweeps warm_up r_hat settled negative_rate
    skipped_rows pruned_levels through archived_through preset rank paper_a trace choices"""
ARCHIVE_COLUMNS = "click _id _time _meta _hash _received _joined _late _no_clicks"
REDIS_SCRIPT_KEYS = """changed control corrections events events_counts format ids joined
    last_version learned lease live summary timeline unarchived versions wanted went_live"""
REDIS_HASH_FIELDS = {
    "control": "generation paused switching",
    "events_counts": "accepted bytes last",
    "joined": "commits head state",
    "learned": "epoch first first_change revision through",
    "summary": "join learning problem",
    "timeline": "since",
}
METRIC_NAMES = """
    bayesctr_predict_seconds bayesctr_feedback_seconds bayesctr_predictions_total
    bayesctr_sampled_requests_total bayesctr_field_values_total bayesctr_workers
    bayesctr_model_ready bayesctr_model_stale bayesctr_model_version bayesctr_model_live_version
    bayesctr_model_refused bayesctr_model_age_seconds bayesctr_model_data_age_seconds
    bayesctr_feedback_state"""
# The expected value of each metric when the numeric fields of `FeedbackStatus` are 1, 2, 3 and so
# on, in declaration order.
FEEDBACK_METRIC_VALUES = {
    "bayesctr_feedback_accepted_total": 1,
    "bayesctr_feedback_waiting": 3,
    "bayesctr_feedback_learned_impressions_total": 4,
    "bayesctr_feedback_learned_clicks_total": 5,
    "bayesctr_feedback_skipped_impressions_total": 6,
    "bayesctr_feedback_skipped_clicks_total": 7,
    "bayesctr_feedback_duplicates_total": 8,
    "bayesctr_feedback_unmatched_clicks_total": 9,
    "bayesctr_feedback_late_clicks_total": 10,
    "bayesctr_feedback_expired_total": 11,
    "bayesctr_feedback_excluded_total": 12,
    "bayesctr_feedback_damaged_total": 13,
    "bayesctr_feedback_lag_seconds": 15,
    "bayesctr_feedback_stream_used": 16,
    "bayesctr_feedback_logloss": 17,
    "bayesctr_feedback_calibration": 18,
}
ENVIRONMENT_VARIABLES = [
    "BAYESCTR_REDIS_URL",
    "BAYESCTR_REDIS_PASSWORD",
    "BAYESCTR_REDIS_SENTINEL_PASSWORD",
    "BAYESCTR_REDIS_TIMEOUT_SECONDS",
    "BAYESCTR_DATA_DIR",
    "BAYESCTR_NAMESPACE",
    "BAYESCTR_API_KEY",
    "BAYESCTR_DRAIN_SECONDS",
    "BAYESCTR_JOIN_WINDOW_SECONDS",
    "BAYESCTR_RETENTION_SECONDS",
    "BAYESCTR_STREAM_MAX_BYTES",
    "BAYESCTR_KEEP_FIELDS",
    "BAYESCTR_ARCHIVE",
    "BAYESCTR_ARCHIVE_RETENTION_DAYS",
    "BAYESCTR_MAX_NEW_LEVELS",
    "BAYESCTR_FTRL_ALPHA",
    "BAYESCTR_FTRL_BETA",
    "BAYESCTR_FTRL_L1",
    "BAYESCTR_FTRL_L2",
    "BAYESCTR_FTRL_DRIFT",
    "BAYESCTR_LOG_FORMAT",
    "BAYESCTR_MODEL",
    "BAYESCTR_METRICS_DIR",
]
OPENAPI_SCHEMAS = {
    "PredictRequest": "context candidates",
    "PredictResponse": "model revision predictions ignored_fields",
    "Prediction": "ctr std low high sample",
    "FeedbackRequest": "events",
    "Event": "type id features context candidate clicked time meta",
    "FeedbackResponse": "accepted",
    "DrawsRequest": "candidates context",
    "DrawsResponse": "model revision predictions",
    "Draws": "ctr std low high draws",
    "Status": "model feedback problem",
    "ModelStatus": "version revision levels draws rank spec",
    "Spec": "label fields columns tables",
    "Field": "name kind separator of values alpha required",
    "Table": "key columns file",
    "FeedbackStatus": (
        "state reason accepted unread waiting learned_impressions learned_clicks "
        "skipped_impressions skipped_clicks duplicates unmatched_clicks "
        "late_clicks expired excluded damaged revision lag_seconds stream_used "
        "logloss calibration"
    ),
    "Overview": "health model versions feedback recent timeline",
    "Finding": "level title reason",
    "ServedModel": "version revision preset levels draws trained_rows trained_click_rate columns",
    "Column": "name reading",
    "Version": "version state published_at note verdict",
    "Recent": "seconds sums calibration logloss baseline_logloss",
    "Sums": "predictions events impressions clicks predicted_clicks loss squared_loss",
    "Estimate": "value low high",
    "Timeline": "start now step_seconds periods switches",
    "Period": "start sums",
    "Switch": "version time",
    "Detail": "detail",
}
OPENAPI_OPERATIONS = {
    "/predict": "predict",
    "/feedback": "feedback",
    "/draws": "draws",
    "/status": "status_status_get",
    "/healthz": "healthz_healthz_get",
    "/readyz": "readyz_readyz_get",
    "/metrics": "prometheus_metrics_get",
    "/overview": "get_overview_overview_get",
}
CLI_OPTIONS = {
    "demo": "--seconds --port",
    "train": (
        "--out --publish --force --spec --label --ignore --table --weight "
        "--impressions --negative-rate --skip-bad-rows --preset --rank --paper-a "
        "--sweeps --draws --seed --threads --since --through --prune --memory-gb "
        "--checkpoints --checkpoint-seconds --engine --master --tasks"
    ),
    "retrain": (
        "--since --force --sweeps --threads --memory-gb --checkpoints --engine --master --tasks"
    ),
    "evaluate": (
        "--weight --impressions --negative-rate --skip-bad-rows --json --report "
        "--compare --by --seed"
    ),
    "predict": "--out",
    "spec": "--spec --label --ignore --table --weight --impressions --skip-bad-rows",
    "inspect": "--pairs --json",
    "table": "--replace",
    "publish": "--force",
    "models": "",
    "rollback": "--frozen --force",
    "serve": "--model --host --port --workers",
    "up": "--model --host --port --workers",
    "update": "",
    "learning": "",
    "exclude": "--from --to --where --undo",
    "replay": "--url --learn --batch --json",
    "simulate": "--rows --out --seed --click-rate",
    "contest": "--out --seed",
}


def split_values(names_by_key):
    """Split each space-separated value of the dictionary `names_by_key` into a list of names."""
    return {key: names.split() for key, names in names_by_key.items()}


@pytest.mark.parametrize("struct_type", STORED_DOCUMENTS, ids=lambda cls: cls.__name__)
def test_stored_json_round_trips(struct_type):
    """The documents have non-default values, so a key that the decoder ignores fails the test."""
    document = STORED_DOCUMENTS[struct_type]
    decoded = msgspec.json.decode(document, type=struct_type)
    assert json.loads(msgspec.json.encode(decoded)) == json.loads(document)


@pytest.mark.parametrize("path", MODEL_PATHS.values(), ids=MODEL_PATHS)
def test_model_file_keeps_array_names_and_manifest_keys(path):
    rewritten_arrays = safetensors.numpy.load(
        serialization.serialize_model(serialization.load_model(path))
    )
    manifest = json.loads(rewritten_arrays["manifest"].tobytes())
    stored_arrays = safetensors.numpy.load_file(path)
    array_names = {
        f"{component}.{name}"
        for component, names in MODEL_ARRAY_NAMES_BY_COMPONENT.items()
        for name in names.split()
    }
    assert rewritten_arrays.keys() == {"manifest", "manifest_crc32", *array_names}
    for name in array_names:
        np.testing.assert_array_equal(rewritten_arrays[name], stored_arrays[name], name)
    assert list(manifest) == ["format_version", "spec", "training", "tangent_rate", "crc32"]
    assert list(manifest["training"]) == TRAINING_KEYS.split()


def test_training_summary_keeps_keys():
    assert list(bayesctr.load(MODEL_PATHS["varied"]).training) == TRAINING_KEYS.split()


def test_archive_keeps_column_names():
    assert list(RESERVED_COLUMNS) == ARCHIVE_COLUMNS.split()
    stored_schema = pl.read_parquet_schema(min(ARCHIVE_DIRECTORY.rglob("*.parquet")))
    assert set(RESERVED_COLUMNS) <= stored_schema.keys()


def test_redis_scripts_keep_key_names_and_hash_fields():
    modules = (
        feedback_status,
        feedback_stream,
        learner_scripts,
        registry_scripts,
        time_series,
        update_subscriber,
    )
    scripts = [
        item for module in modules for item in vars(module).values() if type(item) is LuaScript
    ]
    assert {key for script in scripts for key in script.keys} == set(REDIS_SCRIPT_KEYS.split())
    source = "\n".join(script.source for script in scripts)
    for key_name, expected_fields in split_values(REDIS_HASH_FIELDS).items():
        lua_variable = f"{RedisKey(key_name).name.lower()}_key"
        # Collect the arguments of every hash command (HGET, HSET, ...) on this key.
        arguments = " ".join(re.findall(rf"'H[A-Z]+', {lua_variable}, ([^()]*)", source))
        assert set(re.findall(r"'(\w+)'", arguments)) == set(expected_fields), key_name


def test_redis_commands_keep_key_names_and_hash_fields():
    store = RedisStore("redis://127.0.0.1", "test", timeout_seconds=1)
    client = MagicMock()
    store._client = client
    client.hmget.return_value = None, None, None
    learner_state.LearnerStateStore(store).get_control_state()
    client.hmget.assert_called_once_with(
        "bayesctr:{test}:control", ("generation", "paused", "switching")
    )

    entity_tables.write_entity_rows(store, "ad", {1: b"{}"}, replace=False)
    assert client.hset.call_args.args[0] == "bayesctr:{test}:entities:ad"
    assert client.set.call_args.args[0] == "bayesctr:{test}:entities_revision"

    model_registry.ModelRegistry(store).record_startup_model("checksum")
    assert client.set.call_args.args[0] == "bayesctr:{test}:started_with"

    time_series.report_traffic(
        store,
        worker_token="token",
        sequence_number=1,
        totals=time_series.ActivityTotals(),
        age_seconds=0,
    )
    registered_script = client.register_script.return_value
    assert "bayesctr:{test}:reported:token" in registered_script.call_args.kwargs["keys"]

    record = msgspec.json.decode(
        STORED_DOCUMENTS[model_registry.VersionRecord], type=model_registry.VersionRecord
    )
    assert record.list_chunk_keys() == ["chunk:a:0", "chunk:a:1"]


def test_prometheus_keeps_metric_names():
    """Only the feedback metrics' values are checked, so the other metrics' inputs are arbitrary."""
    # A row for each of 8 status codes, with 12 bucket counts and the sum of the latencies.
    histograms = np.zeros((8, 13))
    metric_families = [
        prometheus.build_latency_metric("predict", histograms),
        prometheus.build_latency_metric("feedback", histograms),
        *prometheus.build_traffic_metrics(1, 2),
        prometheus.build_field_values_metric([], np.zeros(0)),
        *prometheus.build_model_metrics(
            [prometheus.WorkerState(1, 1, 1, 1, 1)], model_registry.VersionListing({}, 1, 1)
        ),
        *prometheus.build_feedback_metrics(
            feedback_status.FeedbackStatus("learning", None, *range(1, 19))
        ),
    ]
    text = prometheus.render_metrics(metric_families).decode()
    assert set(re.findall(r"# TYPE (\w+)", text)) == {
        *METRIC_NAMES.split(),
        *FEEDBACK_METRIC_VALUES,
    }
    names_and_values = re.findall(r"^(bayesctr_feedback_\w+) (\S+)$", text, re.MULTILINE)
    assert {name: float(value) for name, value in names_and_values} == FEEDBACK_METRIC_VALUES


def test_settings_keep_environment_variable_names(monkeypatch):
    aliases = [field.validation_alias for field in Settings.model_fields.values()]
    assert aliases == ENVIRONMENT_VARIABLES
    monkeypatch.setenv("BAYESCTR_FTRL_DRIFT", "0.25")
    assert read_settings().ftrl_drift == 0.25
    monkeypatch.setenv("BAYESCTR_FTRL_DRIFT", "-1")
    with pytest.raises(InputError, match=r"^BAYESCTR_FTRL_DRIFT "):
        read_settings()


def test_evaluate_json_keeps_keys():
    """Each input number is distinct, so the output shows which JSON key each field maps to."""
    result = ComparisonResult(
        [Metrics(*range(1, 8))] * 2, [{"auc": MetricDifference(8, 9, 10)}], has_small_sample=True
    )
    predictors = [Predictor("a", None), Predictor("b", None)]
    comparison = Comparison(predictors, result, "site", [SliceResult("c", False, result)], [0, 11])
    metrics = {"logloss": 3, "auc": 5, "rmse": 6, "calibration": 7}
    expected_first_predictor = {"rows": 1, "clicks": 2, "baseline_logloss": 4, **metrics}
    differences = {"auc": {"difference": 8, "low": 9, "high": 10}}
    expected_second_predictor = {
        "name": "b",
        "kind": "column",
        "differences": differences,
        "rough": True,
        **metrics,
    }
    expected_slice = {
        "value": "c",
        "pooled": False,
        "comparisons": [expected_second_predictor],
        **expected_first_predictor,
    }
    assert comparison.to_dict() == {
        **expected_first_predictor,
        "comparisons": [expected_second_predictor | {"clipped_rows": 11}],
        "by": {"field": "site", "groups": [expected_slice]},
    }


def test_openapi_keeps_schema_property_and_operation_names():
    document = ServiceApp(MagicMock(), MagicMock(), MagicMock(), MagicMock()).api.openapi()
    schemas = document["components"]["schemas"]
    paths = document["paths"]
    properties = {name: list(schema["properties"]) for name, schema in schemas.items()}
    assert properties == split_values(OPENAPI_SCHEMAS)
    assert [schema["title"] for schema in schemas.values()] == list(schemas)
    references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(document))
    assert set(references) == {f"#/components/schemas/{name}" for name in schemas}
    operations = {
        path: operation["operationId"] for path in paths for operation in paths[path].values()
    }
    assert operations == OPENAPI_OPERATIONS
    overview_parameters = paths["/overview"]["get"]["parameters"]
    assert [parameter["name"] for parameter in overview_parameters] == ["span"]


def test_cli_keeps_command_and_option_names():
    options = {
        name: [flag for option in command.params for flag in option.opts if flag.startswith("--")]
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert options == split_values(CLI_OPTIONS)
