import os

import lab

os.environ.update(
    PRETIX_CONFIG_FILE=os.devnull,
    PRETIX_PRETIX_DATADIR=str(lab.FOLDER),
    PRETIX_PRETIX_URL="http://localhost",
    PRETIX_DJANGO_SECRET=lab.SECRET_KEY,
    PRETIX_DJANGO_DEBUG="off",
    PRETIX_DATABASE_BACKEND="postgresql",
    PRETIX_REDIS_LOCATION=f"{lab.REDIS}/0",
    PRETIX_CELERY_BROKER=f"{lab.REDIS}/1",
    PRETIX_CELERY_BACKEND=f"{lab.REDIS}/2",
    PRETIX_MAIL_HOST=lab.HOST,
    PRETIX_MAIL_PORT=str(lab.SMTP_PORT),
    PRETIX_MAIL_ADMINS=lab.OPERATOR,
)

from pretix.settings import *

DATABASES["default"] |= lab.DATABASE
INSTALLED_APPS += lab.ADDED_APPS
