import secrets
import shutil
import subprocess

import pytest
import yaml

from tests.support.cluster import ROOT
from tests.support.programs import require

SECRETS = ["POSTGRES_PASSWORD", "REDIS_PASSWORD", "NATS_PASSWORD", "FLOWER_PASSWORD", "SECRET_KEY"]


class Compose:
    """A copy of docker-compose.yml, as docker-compose reads it beside a .env."""

    def __init__(self, folder):
        self.folder = folder
        self.secrets = {name: secrets.token_hex(32) for name in SECRETS}
        shutil.copy(ROOT / "docker-compose.yml", folder)

    def config(self, **changes):
        variables = (self.secrets | changes).items()
        (self.folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables))
        command = [require("docker-compose"), "config"]
        return subprocess.run(command, cwd=self.folder, env={}, capture_output=True, text=True, check=False)

    def services(self, **changes):
        result = self.config(**changes)
        assert (result.returncode, result.stderr) == (0, "")
        return yaml.safe_load(result.stdout)["services"]


@pytest.fixture
def compose(tmp_path):
    return Compose(tmp_path)
