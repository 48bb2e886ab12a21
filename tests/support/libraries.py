"""What `forking` imports once for all its forks. Nothing here may read the settings or import Belfry."""

import gc
import sys
import zoneinfo
from importlib import import_module

from django.conf import settings

MODULES = """
    celery.app.amqp celery.app.control celery.app.log celery.apps.beat celery.apps.worker celery.bin.celery
    celery.concurrency.prefork celery.fixups.django celery.worker.components celery.worker.consumer
    celery.worker.strategy cron_descriptor cronsim crontab dateutil.relativedelta django.contrib.admin
    django.core.management.commands.makemigrations django.core.management.commands.migrate
    django.db.backends.postgresql.base django.db.backends.sqlite3.base django.template.defaulttags
    django.utils.feedgenerator environ kombu.transport.redis msgspec platformdirs psutil pytest smtplib
    waitress whitenoise xml.etree.ElementTree
""".split()  # noqa: SIM905

gc.disable()
for module in MODULES:
    import_module(module)
assert not settings.configured
# Celery's command line has loaded Belfry's plug-in, and a fork may be for another release.
for name in [name for name in sys.modules if name.startswith("tasks_app")]:
    del sys.modules[name]

ZONES = [zoneinfo.ZoneInfo(name) for name in zoneinfo.available_timezones()]  # django-celery-beat loads all.
gc.freeze()
gc.set_threshold(50_000)
gc.enable()
