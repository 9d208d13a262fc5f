"""Make sure that the browser test has a Chromium: the system's, Debian's or Playwright's own."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress


def on_path() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def is_root_on_debian() -> bool:
    with suppress(OSError):
        return platform.freedesktop_os_release()["ID"] == "debian" and os.geteuid() == 0
    return False


if __name__ == "__main__":
    if importlib.util.find_spec("playwright") is None:
        print("Playwright is not installed here, so the browser test will skip.")
    elif found := on_path():
        print(f"The browser test will use {found}.")
    elif is_root_on_debian():
        subprocess.run(["apt-get", "update", "-q"], check=True)
        install = ["apt-get", "install", "-qy", "--no-install-recommends", "chromium"]
        subprocess.run(install, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
    else:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
