"""Run a pod's command as a local process, with the environment that its template specifies.

Three substitutions apply: each volume becomes a local directory, each Service address or wildcard
bind address becomes 127.0.0.1, and each container port behind a Service becomes a free port.

A *component* is a role in the release, such as "service" or "redis", and has one pod template.
"""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

from bayesctr_featurestore.redis_client.embedded_server import find_redis_server
from tests.support.cli_runner import EXECUTABLE_PATH
from tests.support.deployment.helm import COMPONENT_LABEL, filter_by_kind, get_pod_templates
from tests.support.deployment.kubernetes_api import run_background_process
from tests.support.polling import find_free_port

# Text that a component's command must contain after substitution, to listen only on loopback.
_LOOPBACK_BIND_OPTIONS = {"service": "--host 127.0.0.1 ", "redis": "\nbind 127.0.0.1\n"}


class PodRunner(ExitStack):
    """Run the pods of a Helm release as local processes, and kill them when the context exits.

    Args:
        namespace: `Namespace` from which secrets are read.
        resources: Rendered resources of the release.
        directory: Directory for the volumes and the process logs.

    Attributes:
        pod_templates: Pod template of each component.
        ports: Local port of each component that has a Service.
    """

    def __init__(self, namespace, resources, directory):
        super().__init__()
        self.namespace = namespace
        self.pod_templates = get_pod_templates(resources)
        self.directory = directory
        self.ports = {}
        self._start_count = 0
        # "0.0.0.0" and "* -::*" are the wildcard bind addresses of the service and of Redis.
        self._address_substitutions = {"0.0.0.0": "127.0.0.1", "* -::*": "127.0.0.1"}
        for service in filter_by_kind(resources, "Service"):
            self._assign_local_port(service)

    def get_container(self, component):
        """Return the specification of the only container in the pod of `component`."""
        (container,) = self.pod_templates[component]["spec"]["containers"]
        return container

    def start_pod(self, component):
        """Start the command of `component` in the background, and return its process.

        The output goes to COMPONENT-N.log in `directory`. N counts this method's calls from 1.
        """
        self._start_count += 1
        command, popen_options = self._localize_command(component, command=None)
        assert _LOOPBACK_BIND_OPTIONS.get(component, "") in " ".join(command)
        log_path = self.directory / f"{component}-{self._start_count}.log"
        return self.enter_context(run_background_process(command, log_path, **popen_options))

    def run_command(self, component, command=None, **run_options):
        """Run a command in a pod's environment, and return the completed process.

        Args:
            component: Name of the component whose pod provides the environment.
            command: Command to run as `kubectl exec` would. The default is the pod's own command.
            **run_options: Additional arguments of `subprocess.run`.
        """
        command, popen_options = self._localize_command(component, command)
        return subprocess.run(
            command, capture_output=True, text=True, timeout=300, **popen_options, **run_options
        )

    def _assign_local_port(self, service):
        """Map the address of `service` and the port of its container to one free local port."""
        component = service["spec"]["selector"][COMPONENT_LABEL]
        (service_port,) = service["spec"]["ports"]
        (container_port,) = self.get_container(component)["ports"]
        assert service_port["targetPort"] == container_port["name"]
        local_port = find_free_port()
        self.ports[component] = local_port
        service_address = f"{service['metadata']['name']}:{service_port['port']}"
        self._address_substitutions[service_address] = f"127.0.0.1:{local_port}"
        self._address_substitutions[str(container_port["containerPort"])] = str(local_port)

    def _localize_command(self, component, command):
        """Return the command and its `subprocess.Popen` options, with local addresses and paths.

        If `command` is None, the container's own command is used.
        """
        container = self.get_container(component)
        substitutions = self._address_substitutions | self._create_volume_directories(component)
        # Match only whole words, so that a port number does not match inside a longer number.
        pattern = "|".join(rf"(?<!\w){re.escape(text)}(?!\w)" for text in substitutions)

        def apply_substitutions(text):
            return re.sub(pattern, lambda match: substitutions[match[0]], text)

        search_path = [EXECUTABLE_PATH.parent, Path(find_redis_server()).parent, os.environ["PATH"]]
        home_directory = substitutions["/tmp"]
        environment = {"PATH": os.pathsep.join(map(str, search_path)), "HOME": home_directory}
        for variable in container["env"]:
            if "value" in variable:
                environment[variable["name"]] = apply_substitutions(variable["value"])
            else:
                secret_reference = variable["valueFrom"]["secretKeyRef"]
                environment[variable["name"]] = self.namespace.read_secret(**secret_reference)

        if not command:
            command = container.get("command", ["bayesctr"]) + container.get("args", [])
        local_command = [apply_substitutions(argument) for argument in command]
        return local_command, {"env": environment, "cwd": home_directory}

    def _create_volume_directories(self, component):
        """Create a local directory for each volume mount, and return them by mount path.

        Pods that mount the same PersistentVolumeClaim share its directory.
        """
        pod_spec = self.pod_templates[component]["spec"]
        volumes = {volume["name"]: volume for volume in pod_spec["volumes"]}
        directories = {}
        for mount in self.get_container(component)["volumeMounts"]:
            claim = volumes[mount["name"]].get("persistentVolumeClaim")
            directory_name = claim["claimName"] if claim else f"{component}-{mount['name']}"
            directory = self.directory / directory_name
            directory.mkdir(exist_ok=True)
            directories[mount["mountPath"]] = str(directory)
        return directories
