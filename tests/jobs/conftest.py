import os
import shutil

import pytest


@pytest.fixture
def browser(tmp_path):
    """Headless Chromium, which saves into tmp_path/downloads."""
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        assert not os.environ.get("REQUIRE_BROWSER"), "chromium and chromedriver are not on PATH"
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu"]
    flags = ["--headless", "--window-size=1280,800", f"--user-data-dir={tmp_path / 'profile'}", "--no-first-run"]
    for flag in [*flags, *(f"--disable-{name}" for name in quiet), *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path / "downloads")})
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser
