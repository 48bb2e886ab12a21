import os
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import ROOT


def test_the_pages_work_with_another_user_model_and_address():
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "CELERY_BROKER_URL": "memory://"}
    script = Path(__file__).parent / "host" / "visit.py"

    visit = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True, check=False)

    assert visit.returncode == 0, visit.stderr
