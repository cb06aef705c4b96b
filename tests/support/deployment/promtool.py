"""Locate Prometheus's `promtool`, which checks and tests alert rules."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import platformdirs
import pytest

# Older Debian releases ship promtool in `prometheus`, and newer ones in a package of its own.
_APT_PACKAGE_PATTERN = "?or(?exact-name(prometheus),?exact-name(promtool))"


def find_promtool():
    """Return the path of `promtool`, from PATH or else from Debian's package.

    conda-forge's Prometheus package lacks promtool. Debian's package is extracted into the
    user's cache directory, which needs no root access. Skip the calling test if there is no
    `apt-get`.
    """
    cached_path = platformdirs.user_cache_path("bayesctr", ensure_exists=True) / "promtool-from-apt"
    if executable_path := shutil.which("promtool") or shutil.which(cached_path):
        return executable_path
    if not shutil.which("apt-get"):
        pytest.skip("promtool is not on PATH. It is distributed with Prometheus.")
    _download_promtool(cached_path)
    return cached_path


def _download_promtool(output_path):
    """Extract `promtool` from Debian's package to `output_path`, using temporary apt state."""
    with tempfile.TemporaryDirectory(dir=output_path.parent) as directory_name:
        directory = Path(directory_name)
        (directory / "lists/partial").mkdir(parents=True)
        apt_command = [
            "apt-get",
            "-qq",
            f"-oDir::State::Lists={directory}/lists",
            f"-oDir::Cache={directory}",
        ]
        subprocess.run([*apt_command, "update"], cwd=directory, check=True)
        subprocess.run([*apt_command, "download", _APT_PACKAGE_PATTERN], cwd=directory, check=True)
        for package_path in directory.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package_path, directory / "files"], check=True)
        (directory / "files/usr/bin/promtool").replace(output_path)
