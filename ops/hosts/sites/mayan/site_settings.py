import os

import lab

os.environ.update(
    MAYAN_MEDIA_ROOT=str(lab.FOLDER),
    MAYAN_SECRET_KEY=lab.SECRET_KEY,
    MAYAN_DATABASES=repr({"default": lab.DATABASE}),
    MAYAN_CELERY_BROKER_URL=f"{lab.REDIS}/1",
    MAYAN_CELERY_RESULT_BACKEND=f"{lab.REDIS}/2",
    MAYAN_EMAIL_HOST=lab.HOST,
    MAYAN_EMAIL_PORT=str(lab.SMTP_PORT),
)

from mayan.settings.production import *

ADMINS = [("Operator", lab.OPERATOR)]
INSTALLED_APPS += lab.ADDED_APPS
