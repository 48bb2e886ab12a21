from weblate.settings_example import *

import lab

DEBUG = False
SECRET_KEY = lab.SECRET_KEY
SITE_DOMAIN = "localhost"
SITE_URL = f"http://{SITE_DOMAIN}"
OTP_WEBAUTHN_RP_ID, OTP_WEBAUTHN_ALLOWED_ORIGINS = SITE_DOMAIN, [f"https://{SITE_DOMAIN}"]
DATA_DIR = str(lab.FOLDER)
CACHE_DIR, MEDIA_ROOT, STATIC_ROOT = (str(lab.FOLDER / name) for name in ("cache", "media", "static"))
DATABASES["default"] |= lab.DATABASE
CACHES["default"]["LOCATION"] = f"{lab.REDIS}/0"
CELERY_BROKER_URL = CELERY_RESULT_BACKEND = f"{lab.REDIS}/1"
ADMINS = (lab.OPERATOR,)
EMAIL_HOST, EMAIL_PORT = lab.HOST, lab.SMTP_PORT
for logger in LOGGING["loggers"].values():
    logger["level"] = "INFO"

CREATE_GLOSSARIES = False  # They need a repository that only the web form makes.

# Each of these would call out.
ENABLE_AVATARS = WEBSITE_ALERTS_ENABLED = SUPPORT_STATUS_CHECK = False

INSTALLED_APPS += lab.ADDED_APPS
