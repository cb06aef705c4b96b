"""Test the resources that the Helm chart renders, and its validation of values."""

import re
from functools import cache
from importlib.metadata import version

import kubernetes_validate
import pytest
import yaml

from bayesctr.runtime.http_server import GRACEFUL_SHUTDOWN_SECONDS
from bayesctr.settings import ENV_PREFIX, Settings
from tests.support.deployment.helm import (
    CHART_DIRECTORY,
    VALUES_BY_SCENARIO,
    filter_by_kind,
    get_helm_output,
    get_pod_templates,
    render_chart,
    run_helm,
)

DNS_PORT = 53
HTTPS_PORT = 443
REDIS_PORT = 6379
SERVICE_PORT = 8000

for_each_scenario = pytest.mark.parametrize("scenario", VALUES_BY_SCENARIO)


@cache
def render_scenario(scenario):
    """Return the resources of the release "ads" for a key of `VALUES_BY_SCENARIO`."""
    return render_chart(VALUES_BY_SCENARIO[scenario])


def matches_selector(selector, pod):
    """Return whether the label `selector` matches `pod`. Only the operator `In` is supported."""
    labels = pod["metadata"]["labels"]
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        term["operator"] == "In" and labels.get(term["key"]) in term["values"]
        for term in selector.get("matchExpressions", [])
    )


def find_selected_components(selector, resources):
    """Return the names of the components, such as "learner", whose pods `selector` matches."""
    return {
        component
        for component, pod in get_pod_templates(resources).items()
        if matches_selector(selector, pod)
    }


def get_environment(pod):
    """Return the first container's environment variables. One set by `valueFrom` maps to None."""
    return {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}


@for_each_scenario
def test_chart_passes_helm_lint(scenario):
    get_helm_output("lint", "--strict", CHART_DIRECTORY, values=VALUES_BY_SCENARIO[scenario])


@pytest.mark.parametrize(
    ("scenario", "kubernetes_version"),
    [("default", "1.30"), ("external_services", "1.30"), ("spark", "1.37")],
)
def test_resources_match_kubernetes_schemas(scenario, kubernetes_version):
    for resource in render_scenario(scenario):
        kubernetes_validate.validate(resource, kubernetes_version, strict=True)


def test_app_version_equals_package_version():
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["appVersion"] == version("bayesctr")


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("learner.joinWindow=60", "joinWindow"),
        ("learner.joinWindowSeconds=-1", "joinWindowSeconds"),
        ("service.resources.limit.cpu=1", "limit"),
        ("retrain.engine=flink", "engine"),
        ("retrain.schedule=daily", "schedule"),
        ("podSecurityContext.runAsUser=0", "runAsUser"),
        ("image.repository=ads/serving:1", "repository"),
        ("ingress.enabled=true", "Set ingress.host"),
        ("retrain.engine=spark", "Set archive.uri"),
        # The limit is half of Redis's maxmemory, which is 60% of 2,048 MiB by default.
        ("learner.streamMaxMib=1024", "Lower it to 614"),
        ("redis.external.url=redis://:hunter2@redis", "contains a password"),
        ("archive.uri=s3://id:hunter2@bucket", "contains credentials"),
        ("redis.external.url=redis://redis,redis.external.caSecret=ca", "TLS is disabled"),
        ("redis.external.sentinelPasswordKey=word", "Set redis.existingSecret"),
        ("service.autoscaling.minReplicas=11", "exceeds maxReplicas"),
        ("service.resources.requests=null", "Set service.resources.requests.cpu"),
    ],
)
def test_chart_rejects_invalid_values(setting, expected_message):
    result = run_helm("template", CHART_DIRECTORY, "--set", setting)
    assert result.returncode != 0
    assert expected_message in result.stderr
    assert "hunter2" not in result.stderr  # The password in two of the `setting` URLs.


@for_each_scenario
def test_environment_variables_are_valid_settings(scenario):
    for pod in get_pod_templates(render_scenario(scenario)).values():
        settings = {
            variable: value
            for variable, value in get_environment(pod).items()
            if variable.startswith(ENV_PREFIX)
        }
        assert settings.keys() <= {
            field.validation_alias for field in Settings.model_fields.values()
        }
        Settings(**settings)  # This raises an error if a value is invalid.
        entry_count = len(pod["spec"]["containers"][0]["env"])
        assert len(get_environment(pod)) == entry_count, "duplicate environment variable names"


def test_external_redis_gets_ca_certificate_and_passwords():
    for component in ("service", "learner", "retrain"):
        pod = get_pod_templates(render_scenario("external_services"))[component]
        environment = get_environment(pod)
        mounts = pod["spec"]["containers"][0]["volumeMounts"]
        ca_directory = re.search(
            r"/main\?ssl_ca_certs=(.*)/ca.crt$", environment["BAYESCTR_REDIS_URL"]
        )[1]
        assert ca_directory in [mount["mountPath"] for mount in mounts]
        assert {"BAYESCTR_REDIS_PASSWORD", "BAYESCTR_REDIS_SENTINEL_PASSWORD"} <= environment.keys()
    kinds = {resource["kind"] for resource in render_scenario("external_services")}
    assert not kinds & {"Secret", "StatefulSet", "PersistentVolumeClaim"}


@pytest.mark.parametrize("scenario", ["spark", "external_services"])
def test_large_numbers_render_without_exponent(scenario):
    assert not re.search(
        r"\de\+\d",
        get_helm_output("template", CHART_DIRECTORY, values=VALUES_BY_SCENARIO[scenario]),
    )


@for_each_scenario
def test_selectors_match_only_their_component_and_release(scenario):
    resources = render_scenario(scenario)
    other_release_resources = render_chart(VALUES_BY_SCENARIO[scenario], release="other")
    for kind in ("Deployment", "StatefulSet", "PodDisruptionBudget", "Service"):
        for resource in filter_by_kind(resources, kind):
            selector = resource["spec"]["selector"]
            selector = {"matchLabels": selector} if kind == "Service" else selector
            component = resource["metadata"]["labels"]["app.kubernetes.io/component"]
            assert find_selected_components(selector, resources) == {component}
            assert not find_selected_components(selector, other_release_resources)


def test_resource_names_are_valid_and_unique_for_unusual_release_names():
    # Two names have Helm's maximum length and a common prefix, one starts with a digit, and one
    # contains a dot.
    releases = ["a" * 53, "a" * 52 + "b", "2024", "ads.eu"]
    names = []
    for release in releases:
        for resource in render_chart(VALUES_BY_SCENARIO["spark"], release):
            name = resource["metadata"]["name"]
            kind = resource["kind"]
            assert re.fullmatch(r"[a-z][-a-z0-9]*[a-z0-9]", name)
            # Kubernetes appends 11 characters to the name of a CronJob or a StatefulSet, to derive
            # a Job name or a label value, whose limit is 63.
            max_name_length = 52 if kind in ("CronJob", "StatefulSet") else 63
            assert len(name) <= max_name_length
            assert resource["metadata"]["labels"]["app.kubernetes.io/instance"] == release
            names.append((kind, name))
    assert len(set(names)) == len(names)


@for_each_scenario
def test_pods_have_minimal_privileges(scenario):
    pods = get_pod_templates(render_scenario(scenario))
    for component, pod in pods.items():
        spec = pod["spec"]
        is_spark_driver = component == "retrain" and "executor" in pods
        assert spec["automountServiceAccountToken"] is is_spark_driver
        assert spec["enableServiceLinks"] is False
        assert spec["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
        # The component "test" is the pod of `helm test`.
        assert ("BAYESCTR_API_KEY" in get_environment(pod)) == (component in ("service", "test"))


def test_pods_that_share_a_read_write_once_claim_share_a_node():
    resources = render_chart({"learner": {"nodeSelector": {"pool": "disks"}}})
    archive_pod_specs = {
        component: pod["spec"]
        for component, pod in get_pod_templates(resources).items()
        if "ads-bayesctr-archive" in str(pod["spec"]["volumes"])
    }
    assert archive_pod_specs.keys() == {"learner", "retrain"}
    for spec in archive_pod_specs.values():
        (term,) = spec["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert term["topologyKey"] == "kubernetes.io/hostname"
        assert (
            find_selected_components(term["labelSelector"], resources) == archive_pod_specs.keys()
        )
        assert spec["nodeSelector"] == {"pool": "disks"}
    # The "spark" scenario has a ReadWriteMany archive.
    assert "affinity" not in get_pod_templates(render_scenario("spark"))["learner"]["spec"]


def test_termination_grace_period_exceeds_drain_time():
    spec = get_pod_templates(render_scenario("default"))["service"]["spec"]
    _, sleep_seconds = spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    drain_seconds = Settings.model_fields["drain_seconds"].default + GRACEFUL_SHUTDOWN_SECONDS
    assert spec["terminationGracePeriodSeconds"] > int(sleep_seconds) + drain_seconds


@pytest.mark.parametrize("has_status_page", [False, True])
def test_ingress_does_not_route_metrics_or_probes(has_status_page):
    values = {
        "ingress": {"enabled": True, "host": "ctr.example.com", "statusPage": has_status_page}
    }
    (rule,) = filter_by_kind(render_chart(values), "Ingress")[0]["spec"]["rules"]

    def is_routed(path):
        return any(
            path == entry["path"]
            if entry["pathType"] == "Exact"
            else path.startswith(entry["path"])
            for entry in rule["http"]["paths"]
        )

    assert all(map(is_routed, ["/predict", "/feedback", "/status"]))
    assert not any(map(is_routed, ["/metrics", "/healthz", "/readyz"]))
    assert is_routed("/") == is_routed("/page/api.js") == has_status_page


def is_traffic_allowed(resources, direction, pod, peer, port):
    """Return whether the network policies of `pod` allow traffic to or from `peer` on `port`.

    `direction` is "Ingress" or "Egress". A `peer` of None is an address outside the cluster.
    """
    policies = [
        policy["spec"]
        for policy in filter_by_kind(resources, "NetworkPolicy")
        if direction in policy["spec"]["policyTypes"]
        and matches_selector(policy["spec"]["podSelector"], pod)
    ]

    def matches_rule(rule):
        """Return whether `rule` allows `peer` and `port`. An omitted list matches everything."""
        ports = rule.get("ports")
        peers = rule.get("from") or rule.get("to")
        selectors = [entry["podSelector"] for entry in peers or [] if "podSelector" in entry]
        return (not ports or any(entry.get("port", port) == port for entry in ports)) and (
            not peers or (peer and any(matches_selector(selector, peer) for selector in selectors))
        )

    rules = [rule for policy in policies for rule in policy.get(direction.lower(), [])]
    # A pod that no policy selects is unrestricted.
    return not policies or any(map(matches_rule, rules))


def find_allowed_sources(resources, component, port):
    """Return the components that may connect to `port` of `component`.

    The source "other_pod" is a pod in the same namespace that does not belong to the release.
    """
    pods = get_pod_templates(resources) | {"other_pod": {"metadata": {"labels": {}}}}
    return {
        name
        for name, pod in pods.items()
        if is_traffic_allowed(resources, "Egress", pod, pods[component], port)
        and is_traffic_allowed(resources, "Ingress", pods[component], pod, port)
    }


def test_network_policies_allow_only_required_connections():
    resources = render_scenario("spark")
    assert find_allowed_sources(resources, "redis", REDIS_PORT) == {"service", "learner", "retrain"}
    assert find_allowed_sources(resources, "service", SERVICE_PORT) >= {"test", "other_pod"}
    assert (
        find_allowed_sources(resources, "learner", SERVICE_PORT)
        == find_allowed_sources(resources, "service", SERVICE_PORT + 1)
        == set()
    )
    # Spark's driver and executors connect to each other on random ports.
    for component in ("retrain", "executor"):
        assert find_allowed_sources(resources, component, port=43210) == {"retrain", "executor"}


@pytest.mark.parametrize(
    ("scenario", "expected_components"),
    [
        ("default", set()),
        ("spark", {"retrain"}),
        ("external_services", {"service", "learner", "retrain", "executor"}),
    ],
)
def test_external_egress_is_limited_to_pods_that_need_it(scenario, expected_components):
    resources = render_scenario(scenario)
    pods = get_pod_templates(resources)
    components_with_egress = {
        component
        for component, pod in pods.items()
        if is_traffic_allowed(resources, "Egress", pod, peer=None, port=HTTPS_PORT)
    }
    assert components_with_egress == expected_components
    assert all(
        is_traffic_allowed(resources, "Egress", pod, peer=None, port=DNS_PORT)
        for pod in pods.values()
    )


def test_custom_egress_rules_replace_the_allow_all_rule():
    egress_values = {"networkPolicy": {"egress": [{"ports": [{"port": 6380}]}]}}
    resources = render_chart(VALUES_BY_SCENARIO["external_services"] | egress_values)
    service_pod = get_pod_templates(resources)["service"]
    assert is_traffic_allowed(resources, "Egress", service_pod, peer=None, port=6380)
    assert not is_traffic_allowed(resources, "Egress", service_pod, peer=None, port=HTTPS_PORT)
