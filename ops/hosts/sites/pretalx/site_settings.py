import os

import lab

os.environ.update(
    PRETALX_CONFIG_FILE=os.devnull,
    PRETALX_DATA_DIR=str(lab.FOLDER),
    PRETALX_FILESYSTEM_STATIC=str(lab.FOLDER / "static"),
    PRETALX_DEBUG="false",
    PRETALX_DB_TYPE="postgresql",
    PRETALX_REDIS=f"{lab.REDIS}/0",
    PRETALX_CELERY_BROKER=f"{lab.REDIS}/1",
    PRETALX_CELERY_BACKEND=f"{lab.REDIS}/2",
    PRETALX_MAIL_HOST=lab.HOST,
    PRETALX_MAIL_PORT=str(lab.SMTP_PORT),
    PRETALX_LOGGING_EMAIL=lab.OPERATOR,
)

from pretalx.settings import *

DATABASES["default"] |= lab.DATABASE
INSTALLED_APPS += lab.ADDED_APPS
