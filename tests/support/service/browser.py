"""Start a headless browser under Selenium."""

import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common import WebDriverException

from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.redis_client.installer import find_or_install_program

_CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_INSTALL_HINT = "or install chromium and chromedriver"
"""The alternative that the error message suggests if a program cannot be installed or started."""


def open_browser():
    """Return a WebDriver for Chromium if it and chromedriver are on PATH, or else for Firefox.

    Firefox is installed from conda-forge if needed. Skip the calling test if the installation
    fails, or if Firefox cannot start.
    """
    chromium_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if chromium_path and driver_path:
        return _open_chromium(chromium_path, driver_path)
    return _open_firefox()


def _open_chromium(chromium_path, driver_path):
    options = webdriver.ChromeOptions()
    options.binary_location = chromium_path
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without this flag.
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


def _open_firefox():
    try:
        driver_path = find_or_install_program("geckodriver", "geckodriver", _INSTALL_HINT)
        launcher_path = Path(find_or_install_program("firefox", "firefox", _INSTALL_HINT))
    except BayesctrError as error:
        pytest.skip(f"No browser is available: {error}")
    # conda-forge's `firefox` is a wrapper script, and geckodriver accepts only the real binary.
    binary_path = launcher_path.parent / "FirefoxApp" / "firefox"
    options = webdriver.FirefoxOptions()
    options.binary_location = str(binary_path if binary_path.exists() else launcher_path)
    options.add_argument("--headless")
    try:
        return webdriver.Firefox(options, webdriver.FirefoxService(driver_path))
    except WebDriverException as error:
        pytest.skip(f"Cannot start Firefox. Install GTK, {_INSTALL_HINT}: {error.msg}")
