"""The programs that some tests need. Without one, those tests are skipped."""

import os
import shutil
from pathlib import Path
from unittest import SkipTest

DEBIAN_PACKAGES = {
    "postgres": "postgresql",
    "initdb": "postgresql",
    "ip": "iproute2",
    "promtool": "prometheus",
    "systemd-analyze": "systemd",
}


def require(program):
    """Return a program's path, or skip the test and say what to install."""
    folders = [*_in_front_of_wrappers(), *os.get_exec_path(), *_server_folders()]
    if path := shutil.which(program, path=os.pathsep.join(folders)):
        return path
    raise SkipTest(f"{program} is missing: apt-get install {DEBIAN_PACKAGES.get(program, program)}")


def _in_front_of_wrappers():
    """Debian's `rabbitmq-server` on the PATH would become the system's service account."""
    return [] if os.environ.get("BELFRY_TEST_PATH_ONLY") else ["/usr/lib/rabbitmq/bin"]


def _server_folders():
    """Where Debian puts servers, which is outside a user's PATH."""
    if os.environ.get("BELFRY_TEST_PATH_ONLY"):
        return []
    return ["/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))]
