"""Run a real Kubernetes API server on loopback, without controllers or nodes."""

import base64
import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager

import httpx

from bayesctr_featurestore.redis_client.installer import find_or_install_program
from tests.support.deployment import helm
from tests.support.polling import find_free_port, wait_until

_RELEASE_NAME = "ads"


@contextmanager
def run_background_process(command, log_path, **popen_options):
    """Run a process for the duration of a `with` block, and then kill it.

    Args:
        command: Program and arguments.
        log_path: File that receives the standard output and standard error.
        **popen_options: Additional arguments of `subprocess.Popen`.

    Yields:
        The `subprocess.Popen` of the process.
    """
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file, **popen_options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_api_server(directory):
    """Run etcd and kube-apiserver for the duration of a `with` block.

    Args:
        directory: Directory for the servers' data, certificates and logs, and for the kubeconfig.

    Yields:
        A function that takes a name and creates a `Namespace` with that name.
    """
    etcd_url = f"http://127.0.0.1:{find_free_port()}"
    api_url = f"https://127.0.0.1:{find_free_port()}"
    token = secrets.token_hex()
    certificate_path = directory / "apiserver.crt"
    # The columns are the token, the user name, the user id and the group.
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    commands = {
        "etcd": _build_etcd_command(etcd_url),
        "apiserver": _build_api_server_command(api_url, etcd_url),
    }
    with ExitStack() as stack:
        for name, command in commands.items():
            log_path = directory / f"{name}.log"
            stack.enter_context(run_background_process(command, log_path, cwd=directory))
        # At startup the API server writes its certificate before its key, so wait for the key.
        wait_until((directory / "apiserver.key").exists)
        client = httpx.Client(
            base_url=api_url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate_path),
            trust_env=False,
            timeout=30,
        )
        stack.callback(client.close)
        wait_until(lambda: client.get("/readyz").is_success, timeout_seconds=180)
        kubeconfig_path = directory / "kubeconfig"
        _write_kubeconfig(kubeconfig_path, api_url, certificate_path, token)
        yield lambda name: Namespace(client, kubeconfig_path, name)


def _build_etcd_command(etcd_url):
    return [
        find_or_install_program("etcd", "etcd", helm.INSTALL_HINT),
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://127.0.0.1:{find_free_port()}",
        "--unsafe-no-fsync",
    ]


def _build_api_server_command(api_url, etcd_url):
    return [
        find_or_install_program("kube-apiserver", "kubernetes-server", helm.INSTALL_HINT),
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={httpx.URL(api_url).port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={api_url}",
        "--service-account-key-file=apiserver.key",
        "--service-account-signing-key-file=apiserver.key",
    ]


def _write_kubeconfig(path, api_url, certificate_path, token):
    """Write a kubeconfig file at `path` that authenticates to `api_url` with `token`."""
    cluster = {"server": api_url, "certificate-authority": str(certificate_path)}
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config))


class Namespace:
    """A new Kubernetes namespace, in which the chart is installed as the release `ads`.

    The namespace enforces the "restricted" Pod Security Standard.

    Args:
        client: HTTP client with administrator credentials for the API server.
        kubeconfig_path: Path of a kubeconfig file with the same credentials.
        name: Name of the namespace to create.

    Attributes:
        api_path: URL path of the namespace in the core API group.
    """

    def __init__(self, client, kubeconfig_path, name):
        self.client = client
        self.kubeconfig_path = kubeconfig_path
        self.name = name
        self.api_path = f"/api/v1/namespaces/{name}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        body = {"metadata": {"name": name, "labels": labels}}
        client.post("/api/v1/namespaces", json=body).raise_for_status()

    def get_helm_output(self, *arguments, values=None):
        """Run Helm in this namespace, assert that it succeeds, and return its standard output.

        Args:
            *arguments: Command-line arguments, each converted with `str`.
            values: Chart values, or None to pass none.
        """
        return helm.get_helm_output(
            *arguments, "--namespace", self.name, values=values, kubeconfig=self.kubeconfig_path
        )

    def install_release(self, values):
        """Install or upgrade the release, and return its resources, including its hooks.

        Args:
            values: Chart values that override the defaults.
        """
        self.get_helm_output(
            "upgrade", "--install", _RELEASE_NAME, helm.CHART_DIRECTORY, values=values
        )
        manifest = self.get_helm_output("get", "manifest", _RELEASE_NAME)
        hooks = self.get_helm_output("get", "hooks", _RELEASE_NAME)
        return helm.parse_manifest(manifest + hooks)

    def get_resource(self, resource_path, group_path="api/v1"):
        """Return a resource, or a list of resources, as a dictionary.

        Args:
            resource_path: Path below the namespace, such as "secrets/ads".
            group_path: Path of the API group and version, such as "apis/apps/v1".
        """
        path = f"/{group_path}/namespaces/{self.name}/{resource_path}"
        return self.client.get(path).raise_for_status().json()

    def create_pod(self, name, template):
        """Submit a pod with strict field validation, and return the HTTP response.

        Args:
            name: Name of the pod.
            template: Pod template, with "metadata" and "spec".
        """
        body = {"metadata": template["metadata"] | {"name": name}, "spec": template["spec"]}
        return self.client.post(f"{self.api_path}/pods?fieldValidation=Strict", json=body)

    def read_secret(self, name, key):
        """Return the decoded value of `key` in the secret `name`."""
        return base64.b64decode(self.get_resource(f"secrets/{name}")["data"][key]).decode()

    def put_secret(self, name, entries):
        """Create or replace the secret `name` with `entries`, a dictionary of strings."""
        self.client.delete(f"{self.api_path}/secrets/{name}")
        body = {"metadata": {"name": name}, "stringData": entries}
        self.client.post(f"{self.api_path}/secrets", json=body).raise_for_status()

    def is_authorized(self, service_account, verb, resource_type, namespace=None):
        """Return whether RBAC allows a service account to perform an action.

        Args:
            service_account: Name of a service account in this namespace.
            verb: API verb, such as "create".
            resource_type: Resource type, such as "pods".
            namespace: Namespace of the resource. The default is this namespace.
        """
        attributes = {"namespace": namespace or self.name, "verb": verb, "resource": resource_type}
        user = f"system:serviceaccount:{self.name}:{service_account}"
        response = self.client.post(
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            json={"spec": {"user": user, "resourceAttributes": attributes}},
        )
        return response.raise_for_status().json()["status"]["allowed"]
