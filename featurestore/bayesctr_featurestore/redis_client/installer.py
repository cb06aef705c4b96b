"""Find an external program, or install it from conda-forge without root privileges."""

import asyncio
import fcntl
import shutil
import sys
from pathlib import Path

import platformdirs
lazy import rattler

from bayesctr_common.errors import BayesctrError


def find_or_install_program(name: str, package: str, alternative: str) -> str:
    """Find a program on PATH, or else install it once into the user's cache directory.

    An installation can be slow, so a message is printed to standard error when it starts.

    Args:
        name: The name of the executable, such as "redis-server".
        package: The conda-forge package that provides it, such as "redis-server>=7".
        alternative: The text that follows "Put it on PATH," in the error message if the
            installation fails, such as "or set BAYESCTR_REDIS_URL".

    Returns:
        The path of the executable.

    Raises:
        BayesctrError: If the installation fails.
    """
    if executable_path := shutil.which(name):
        return executable_path
    cache_directory = platformdirs.user_cache_path("bayesctr", ensure_exists=True)
    install_directory = cache_directory / name
    completion_marker = install_directory / "installed"
    with (cache_directory / f"{name}.lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # Only one process installs at a time.
        if not completion_marker.exists():
            print(f"Installing {name} from conda-forge into {install_directory}", file=sys.stderr)
            try:
                asyncio.run(_install_package(package, install_directory))
            except Exception as error:  # rattler's errors have no common base class.
                raise BayesctrError(
                    f"{name} could not be installed: {error}. Put it on PATH, {alternative}."
                ) from error
            completion_marker.touch()
    return str(install_directory / "bin" / name)


async def _install_package(package: str, install_directory: Path) -> None:
    """Install `package` and its dependencies as a conda environment in `install_directory`."""
    virtual_packages = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], [package], virtual_packages=virtual_packages)
    await rattler.install(packages, install_directory, show_progress=False)
