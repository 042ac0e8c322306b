"""A page in a real browser."""

import os
import shutil
import subprocess
import tempfile

import pytest


def rendered(url):
    """The document after Chromium has loaded it and run any scripts."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [browser, *flags, f"--user-data-dir={profile}", "--dump-dom", url]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=120, check=True
        ).stdout
