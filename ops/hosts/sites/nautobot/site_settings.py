import os
from pathlib import Path

import lab

if os.environ["LAB_ROLE"] == "test":
    from nautobot.core.tests.nautobot_config_without_example_apps import *

    TEST_USE_FACTORIES = False  # Its made-up network takes many minutes, and these tests do not need it.
else:
    from nautobot.core.settings import *

    JOBS_ROOT = str(Path(__file__).with_name("jobs"))

SECRET_KEY = lab.SECRET_KEY
ALLOWED_HOSTS = ["localhost", "nautobot.example.com"]
INSTALLATION_METRICS_ENABLED = False
DATABASES["default"] |= lab.DATABASE
CELERY_BEAT_HEARTBEAT_FILE = str(lab.FOLDER / "beat")
ADMINS = [("Operator", lab.OPERATOR)]
EMAIL_HOST, EMAIL_PORT = lab.HOST, lab.SMTP_PORT
INSTALLED_APPS += lab.ADDED_APPS
