import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "These tests need the system package chromium."
        yield playwright.chromium.launch(executable_path=path, args=QUIET, chromium_sandbox=os.getuid() != 0)
