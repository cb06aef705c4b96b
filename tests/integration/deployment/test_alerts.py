"""Test with promtool that each failure fires exactly one alert, and normal operation fires none."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.deployment.helm import filter_by_kind, get_helm_output, parse_manifest
from tests.support.deployment.promtool import find_promtool

PROJECT_DIRECTORY = Path(__file__).parents[3]
RULES_PATH = PROJECT_DIRECTORY / "helm/files/alerts.yaml"
RUNBOOK_PAGE = "docs/guides/monitoring.md"
ALERT_RULES = [
    rule for group in yaml.safe_load(RULES_PATH.read_text())["groups"] for rule in group["rules"]
]

# A Prometheus sample is one value of a time series. Each series has a sample every 5 minutes:
# 24 hours of history, and then 2 recent hours.
STEP_SECONDS = 300
HISTORY_STEP_COUNT = 288
RECENT_STEP_COUNT = 24
ABSENT = "_"  # promtool's notation for a missing sample


def create_gauge(history_value, recent_value=None):
    """Return the samples of a gauge that changes from `history_value` to `recent_value`.

    Without `recent_value`, the gauge is constant. Either value may be `ABSENT`.
    """
    if recent_value is None:
        recent_value = history_value
    return [history_value] * (HISTORY_STEP_COUNT + 1) + [recent_value] * RECENT_STEP_COUNT


def create_counter(history_rate, recent_rate=None):
    """Return the samples of a counter whose rate changes from `history_rate` to `recent_rate`.

    Both rates are per second. Without `recent_rate`, the rate is constant.
    """
    totals = [0]
    for rate in create_gauge(history_rate, recent_rate)[1:]:
        totals.append(totals[-1] + rate * STEP_SECONDS)
    return totals


def create_state_series(recent_state):
    """Return the series of a feedback state that changes from "learning" to `recent_state`."""
    return {
        'feedback_state{state="learning"}': create_gauge(1, ABSENT),
        f'feedback_state{{state="{recent_state}"}}': create_gauge(ABSENT, 1),
    }


def create_field_series(field, **samples_by_kind):
    """Return the series that count the values of `field` by kind, such as "unseen"."""
    return {
        f'field_values_total{{field="{field}",kind="{kind}"}}': samples
        for kind, samples in samples_by_kind.items()
    }


def create_request_series(route, status_code, request_counts):
    """Return the series that counts the responses of `route` with `status_code`."""
    return {f'{route}_seconds_count{{status="{status_code}"}}': request_counts}


def create_latency_series(fast_request_counts, total_request_counts):
    """Return a /predict histogram in which fast requests take up to 5 ms, and the rest 10-25 ms."""
    buckets = {
        "0.005": fast_request_counts,
        "0.01": fast_request_counts,
        "0.025": total_request_counts,
        "+Inf": total_request_counts,
    }
    return create_request_series("predict", 200, total_request_counts) | {
        f'predict_seconds_bucket{{status="200",le="{upper_bound}"}}': request_counts
        for upper_bound, request_counts in buckets.items()
    }


# Each key is a series selector without the prefix "bayesctr_", and each value is its samples.
HEALTHY_SERIES = {
    "up": create_gauge(1),
    "workers": create_gauge(2),
    "model_ready": create_gauge(1),
    "model_stale": create_gauge(0),
    "model_live_version": create_gauge(3),
    "model_refused": create_gauge(0),
    "model_age_seconds": create_gauge(86_400),
    **create_latency_series(create_counter(995), create_counter(1000)),
    **create_request_series("predict", 422, create_counter(10)),
    **create_request_series("predict", 503, create_counter(1)),
    **create_request_series("feedback", 202, create_counter(10)),
    "sampled_requests_total": create_counter(8),
    **create_field_series(
        "user", trained=create_counter(100), unseen=create_counter(600), missing=create_counter(300)
    ),
    'feedback_state{state="learning"}': create_gauge(1),
    "feedback_accepted_total": create_counter(500),
    "feedback_learned_clicks_total": create_counter(5),
    "feedback_lag_seconds": create_gauge(1),
    "feedback_stream_used": create_gauge(0.3),
    "feedback_calibration": create_gauge(1.1),
    "feedback_logloss": create_gauge(0.1, 0.11),
}
NO_TRAFFIC_SERIES = {
    name: create_counter(0) for name in HEALTHY_SERIES if re.search("_(total|count|bucket)", name)
}
NEW_INSTALLATION_SERIES = NO_TRAFFIC_SERIES | {
    "model_ready": create_gauge(0),
    "model_stale": create_gauge(1),
    "model_live_version": create_gauge(0),
}
# `ANOMALOUS_SERIES` fires alerts only if the traffic reaches the rules' minimum sample sizes.
ANOMALOUS_SERIES = {
    "feedback_calibration": create_gauge(1, 3),
    "feedback_logloss": create_gauge(0.1, 0.5),
    **create_field_series("ad", trained=create_counter(1, 0), unseen=create_counter(0, 1)),
}

# No alert may fire in `NORMAL_SCENARIOS`. Each has the series that differ from `HEALTHY_SERIES`.
NORMAL_SCENARIOS = {
    "healthy": {},
    "not installed": {name: create_gauge(ABSENT) for name in HEALTHY_SERIES},
    "new installation": NEW_INSTALLATION_SERIES | create_state_series("no_model"),
    "new installation with manual requests": NEW_INSTALLATION_SERIES
    | create_request_series("predict", 503, create_counter(0, 0.02)),
    "idle": NO_TRAFFIC_SERIES
    | {"model_age_seconds": create_gauge(1e7)}
    | create_state_series("no_learner"),
    "idle since the clicks stopped": NO_TRAFFIC_SERIES | create_state_series("no_clicks"),
    "low traffic": ANOMALOUS_SERIES
    | create_latency_series(create_counter(0), create_counter(0.1))
    | create_request_series("predict", 422, create_counter(0.05))
    | create_request_series("predict", 503, create_counter(0.05))
    | {
        "sampled_requests_total": create_counter(0.1),
        "feedback_learned_clicks_total": create_counter(0.01),
    },
    "low traffic yesterday": ANOMALOUS_SERIES
    | {"sampled_requests_total": create_counter(0.1, 8), "feedback_calibration": create_gauge(1)}
    | {"feedback_learned_clicks_total": create_counter(0.01, 5)},
    "new field": create_field_series(
        "app",
        trained=create_gauge(ABSENT, 0),
        unseen=[ABSENT] * (HISTORY_STEP_COUNT + 1) + create_counter(9)[:RECENT_STEP_COUNT],
    ),
    "new ads, learned online": create_field_series(
        "ad", trained=create_counter(9, 1), online=create_counter(0, 8)
    ),
    # The replica is down for only the last sample.
    "restart": {"up": [*create_gauge(1)[:-1], 0], "model_ready": [*create_gauge(1)[:-1], 0]},
}
# Each item is (expected alert without the prefix "Bayesctr", overrides of `HEALTHY_SERIES`).
FAILURE_SCENARIOS = [
    (
        "Down",
        {
            name: [*samples[: HISTORY_STEP_COUNT + 1], *[ABSENT] * RECENT_STEP_COUNT]
            for name, samples in HEALTHY_SERIES.items()
        },
    ),
    ("ReplicaUnreachable", {"up": create_gauge(1, 0)}),
    ("NoModel", NEW_INSTALLATION_SERIES | {"model_live_version": create_gauge(0, 1)}),
    ("NoModel", NEW_INSTALLATION_SERIES | {"model_ready": create_gauge(1, 0)}),
    ("PredictErrors", create_request_series("predict", 500, create_counter(0, 20))),
    ("FeedbackErrors", create_request_series("feedback", 503, create_counter(0, 1))),
    ("BadRequests", create_request_series("predict", 401, create_counter(0, 100))),
    ("BadRequests", create_request_series("feedback", 422, create_counter(0, 1))),
    ("PredictSlow", create_latency_series(create_counter(995, 950), create_counter(1000))),
    ("ModelStale", {"model_stale": create_gauge(0, 1)}),
    ("ModelOld", {"model_age_seconds": create_gauge(9 * 86_400)}),
    ("ModelRefused", {"model_refused": create_gauge(0, 1)}),
    ("LearningStopped", create_state_series("no_learner")),
    ("LearningStopped", NO_TRAFFIC_SERIES | create_state_series("failing")),
    ("NoClicks", create_state_series("no_clicks")),
    ("FeedbackLag", {"feedback_lag_seconds": create_gauge(1, 900)}),
    ("StreamFilling", {"feedback_stream_used": create_gauge(0.3, 0.9)}),
    ("Miscalibrated", {"feedback_calibration": create_gauge(1, 1.4)}),
    ("Miscalibrated", {"feedback_calibration": create_gauge(1, 0.7)}),
    ("LoglossRose", {"feedback_logloss": create_gauge(0.1, 0.14)}),
    (
        "FieldChanged",
        create_field_series("ad", trained=create_counter(9, 5), unseen=create_counter(1, 5)),
    ),
    (
        "FieldChanged",
        create_field_series("ad", trained=create_counter(9, 0), missing=create_counter(0, 9)),
    ),
]


def generate_input_series(namespace, series_overrides, job):
    """Yield promtool's input series for one installation, labeled with `namespace` and `job`.

    The series are `HEALTHY_SERIES`, updated with `series_overrides`.
    """
    for selector, samples in (HEALTHY_SERIES | series_overrides).items():
        name, _, extra_labels = selector.rstrip("}").partition("{")
        name = name if name == "up" else f"bayesctr_{name}"
        labels = f'namespace="{namespace}",job="{job}",{extra_labels}'
        yield {"series": f"{name}{{{labels}}}", "values": " ".join(map(str, samples))}


def assert_alerts_fire(rules_path, installations, expected_alerts, directory, job="bayesctr"):
    """Assert that exactly `expected_alerts` fire when one Prometheus scrapes all `installations`.

    Args:
        rules_path: File with the alert rules.
        installations: For each namespace, the series that differ from `HEALTHY_SERIES`.
        expected_alerts: For each failing namespace, the alert's name without the prefix "Bayesctr".
        directory: Directory for promtool's test file.
        job: Value of the `job` label of all series.
    """
    firing_alerts_check = {
        "expr": 'count by (namespace, alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{(HISTORY_STEP_COUNT + RECENT_STEP_COUNT) * STEP_SECONDS}s",
        "exp_samples": [
            {"labels": f'{{namespace="{namespace}",alertname="Bayesctr{alert}"}}', "value": 1}
            for namespace, alert in expected_alerts.items()
        ],
    }
    input_series = [
        entry
        for namespace, series_overrides in installations.items()
        for entry in generate_input_series(namespace, series_overrides, job)
    ]
    test_group = {
        "interval": f"{STEP_SECONDS}s",
        "input_series": input_series,
        "promql_expr_test": [firing_alerts_check],
    }
    test_file = {
        "rule_files": [str(rules_path)],
        "evaluation_interval": "1h",
        "tests": [test_group],
    }
    (directory / "tests.json").write_text(json.dumps(test_file))
    command = [find_promtool(), "test", "rules", directory / "tests.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_fires_only_on_its_failure(tmp_path):
    assert {f"Bayesctr{alert}" for alert, _ in FAILURE_SCENARIOS} == {
        rule["alert"] for rule in ALERT_RULES
    }
    failing_installations = {
        f"failure {index}": series_overrides
        for index, (_, series_overrides) in enumerate(FAILURE_SCENARIOS)
    }
    expected_alerts = {
        name: alert
        for name, (alert, _) in zip(failing_installations, FAILURE_SCENARIOS, strict=True)
    }
    assert_alerts_fire(
        RULES_PATH, NORMAL_SCENARIOS | failing_installations, expected_alerts, tmp_path
    )


def test_chart_restricts_monitoring_to_its_release(tmp_path):
    enabled_values = {"enabled": True, "labels": {"team": "bids"}}
    values = {
        "monitoring": dict.fromkeys(["serviceMonitor", "alerts", "dashboard"], enabled_values)
    }
    resources = parse_manifest(
        get_helm_output(
            "template", "shop", PROJECT_DIRECTORY / "helm", "--namespace", "ads", values=values
        )
    )
    (monitor,) = filter_by_kind(resources, "ServiceMonitor")
    (prometheus_rule,) = filter_by_kind(resources, "PrometheusRule")
    selector_labels = monitor["spec"]["selector"]["matchLabels"].items()
    (service,) = [
        resource
        for resource in filter_by_kind(resources, "Service")
        if selector_labels <= resource["metadata"]["labels"].items()
    ]
    assert monitor["spec"]["endpoints"][0]["port"] in [
        port["name"] for port in service["spec"]["ports"]
    ]
    assert prometheus_rule["metadata"]["labels"]["team"] == "bids"

    # The same failure occurs in two namespaces, but only the release's namespace gets an alert.
    job = service["metadata"]["name"]
    failure_series = {"model_refused": create_gauge(1)}
    (tmp_path / "rules.json").write_text(json.dumps(prometheus_rule["spec"]))
    installations = {"ads": failure_series, "other": failure_series}
    assert_alerts_fire(
        tmp_path / "rules.json", installations, {"ads": "ModelRefused"}, tmp_path, job
    )

    (config_map,) = [
        resource for resource in resources if resource["metadata"]["name"] == f"{job}-dashboard"
    ]
    (dashboard,) = map(json.loads, config_map["data"].values())
    assert [variable["name"] for variable in dashboard["templating"]["list"]] == ["datasource"]
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for target in targets:
        query = target["expr"]
        # Every metric in the query must select this release's job and namespace.
        assert query.count(f'{{job="{job}", namespace=~"ads"') == query.count("bayesctr_") > 0


def test_each_alert_has_a_runbook_and_selects_the_bayesctr_job():
    runbook_headings = re.findall(
        r"^### (Bayesctr\w+)$", (PROJECT_DIRECTORY / RUNBOOK_PAGE).read_text(), re.MULTILINE
    )
    assert runbook_headings == [rule["alert"] for rule in ALERT_RULES]
    for rule in ALERT_RULES:
        assert rule["annotations"]["runbook"] == f"{RUNBOOK_PAGE}#{rule['alert'].lower()}"
        # Capture the 15 characters after each metric name, the length of the expected selector.
        for selector in re.findall(r"\b(?:bayesctr_\w+|up\b)(.{0,15})", rule["expr"]):
            assert selector == '{job="bayesctr"'
