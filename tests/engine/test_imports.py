import subprocess
import sys

import pytest


@pytest.mark.once
@pytest.mark.parametrize("module", ["worker.upkeep_process", "core.keeping", "core.codec", "conf"])
def test_a_module_can_be_imported_first_as_in_a_spawned_process(module):
    subprocess.run([sys.executable, "-c", f"import tasks_app.{module}"], check=True)
