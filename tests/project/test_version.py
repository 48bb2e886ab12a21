import subprocess
from importlib import metadata

import pytest

from tests.support.cluster import MANAGE


@pytest.mark.parametrize("arguments", ["--version", "version", "up --version"])
def test_the_version_is_belfry_s(arguments):
    printed = subprocess.check_output([*MANAGE, *arguments.split()], text=True)

    assert printed == f"Belfry {metadata.version('django-belfry')}\n"
