import pytest

from tests.support.servers import find_program

DEBIAN_PACKAGES = {
    "postgres": "postgresql",
    "initdb": "postgresql",
    "ip": "iproute2",
    "systemd-analyze": "systemd",
}


def require(program):
    """Return a program's path, or skip the test and say what to install."""
    if path := find_program(program):
        return path
    pytest.skip(f"{program} is missing: apt-get install {DEBIAN_PACKAGES.get(program, program)}")
