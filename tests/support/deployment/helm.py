"""Run Helm on the chart, and define the scenarios (sets of chart values) that the tests render."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from bayesctr_featurestore.redis_client.installer import find_or_install_program

CHART_DIRECTORY = Path(__file__).parents[3] / "helm"
COMPONENT_LABEL = "app.kubernetes.io/component"
INSTALL_HINT = "or deselect the chart tests"
"""The alternative that the error message suggests if a program cannot be installed."""

# Some scenarios have numbers greater than a million, which the chart must not render as 1e+06.

# Retrains on Spark, and disables autoscaling and topology spread.
SPARK_VALUES = {
    "retrain": {"engine": "spark", "spark": {"conf": {"spark.rpc.io.backLog": 2_000_000}}},
    "archive": {"volume": {"accessMode": "ReadWriteMany"}},
    "service": {"autoscaling": {"enabled": False}, "spreadOver": [], "maxUnavailable": "25%"},
}
# Uses an external Redis, an object store, existing secrets, an ingress and Spark.
EXTERNAL_SERVICES_VALUES = {
    "image": {"repository": "registry.example.com:5000/ads/serving", "pullSecrets": ["registry"]},
    "apiKey": {"existingSecret": "existing", "existingSecretKey": "keys.txt"},
    "redis": {
        "existingSecret": "existing",
        "external": {
            "url": "rediss+sentinel://ads@a.example.com:26379,b.example.com:26379/main",
            "sentinelPasswordKey": "sentinel",
            "caSecret": "redis-ca",
        },
    },
    "archive": {
        "uri": "s3://bucket/archive",
        "existingSecret": "object-store",
        "retentionDays": 90,
        "serviceAccountAnnotations": {"example.com/role": "archive-writer"},
        "extraVolumes": [{"name": "logs", "persistentVolumeClaim": {"claimName": "logs"}}],
        "extraVolumeMounts": [{"name": "logs", "mountPath": "/logs"}],
    },
    "retrain": {"engine": "spark", "logs": ["/logs/old.csv"], "deadlineSeconds": 2_000_000},
    "learner": {"retentionSeconds": 86_400_000, "streamMaxMib": 8192, "keepFields": ["a", "b"]},
    "service": {"nodeSelector": {"pool": "web"}, "tolerations": [{"operator": "Exists"}]},
    "ingress": {"enabled": True, "host": "ctr.example.com", "tlsSecret": "tls", "className": "web"},
    "networkPolicy": {
        "clientNamespaces": ["bidders"],
        "clients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}],
    },
    "extraEnv": [{"name": "BAYESCTR_LOG_FORMAT", "value": "text"}],
    "podLabels": {"team": "ads"},
    "podAnnotations": {"example.com/owner": "ads"},
    "podSecurityContext": {"runAsUser": 1_000_650_000, "fsGroup": None},
}
# Disables retraining, the network policy and the bundled Redis, and enables monitoring.
MINIMAL_VALUES = {
    "retrain": {"enabled": False},
    "monitoring": {name: {"enabled": True} for name in ("serviceMonitor", "alerts", "dashboard")},
    "networkPolicy": {"enabled": False},
    "archive": {"volume": {"existingClaim": "existing"}},
    "redis": {"external": {"url": "redis://redis.example.com"}},
}
VALUES_BY_SCENARIO = {
    "default": {},
    "spark": SPARK_VALUES,
    "external_services": EXTERNAL_SERVICES_VALUES,
    "minimal": MINIMAL_VALUES,
}


def run_helm(*arguments, values=None, kubeconfig=os.devnull):
    """Run Helm without access to the developer's own cluster, and return the completed process.

    Args:
        *arguments: Command-line arguments, each converted with `str`.
        values: Chart values to pass on standard input, or None to pass none.
        kubeconfig: Path of the kubeconfig file. The default defines no cluster.
    """
    command = [
        find_or_install_program("helm", "kubernetes-helm", INSTALL_HINT),
        *map(str, arguments),
    ]
    if values is not None:
        command.append("--values=-")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("HELM_")
    }
    environment["KUBECONFIG"] = str(kubeconfig)
    return subprocess.run(
        command,
        input=json.dumps(values),
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def get_helm_output(*arguments, **options):
    """Run Helm, assert that it succeeds, and return its standard output.

    Args:
        *arguments: Command-line arguments, each converted with `str`.
        **options: Keyword arguments of `run_helm`.
    """
    result = run_helm(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def parse_manifest(manifest):
    """Return the resources in `manifest`, a multi-document YAML string, as dictionaries."""
    return [resource for resource in yaml.load_all(manifest, yaml.CSafeLoader) if resource]


def render_chart(values, release="ads"):
    """Return the resources that `helm template` renders.

    Args:
        values: Chart values that override the defaults.
        release: Name of the Helm release.
    """
    return parse_manifest(get_helm_output("template", release, CHART_DIRECTORY, values=values))


def filter_by_kind(resources, kind):
    """Return the items of `resources` that have the Kubernetes `kind`, such as "Service"."""
    return [resource for resource in resources if resource["kind"] == kind]


def get_pod_templates(resources):
    """Return the pod template of each component in `resources`, keyed by component name.

    A component is a role in the release, such as "service" or "learner". The templates come from
    Deployments, StatefulSets, CronJobs, standalone Pods, and the Spark executors' ConfigMap.
    """
    templates = []
    for resource in resources:
        spec = resource.get("spec", {})
        if "jobTemplate" in spec:
            spec = spec["jobTemplate"]["spec"]
        if "template" in spec:
            templates.append(spec["template"])
    templates += filter_by_kind(resources, "Pod")
    for config_map in filter_by_kind(resources, "ConfigMap"):
        templates += parse_manifest(config_map["data"].get("executor.yaml", ""))
    return {template["metadata"]["labels"][COMPONENT_LABEL]: template for template in templates}
