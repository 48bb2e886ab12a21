import subprocess
import tomllib

import pytest

from tests.support.cluster import MANAGE, ROOT


@pytest.mark.parametrize("arguments", ["--version", "version", "up --version"])
def test_the_version_is_belfry_s(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    printed = subprocess.check_output([*MANAGE, *arguments.split()], text=True)

    assert printed == f"Belfry {project['version']}\n"
