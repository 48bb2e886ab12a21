"""A project on SQLite with Django's default options."""

import pytest

from tests.support.cluster import ROOT

pytestmark = pytest.mark.once

SETTINGS = """
from tests.settings import *
DATABASES["default"]["OPTIONS"] = {options}
"""
READ_THEN_ASK = """
import sqlite3, django
django.setup()
from django.contrib.auth.models import Group
from django.db import connection, transaction
with transaction.atomic():
    Group.objects.count()
    try:
        sqlite3.connect(connection.settings_dict["NAME"], timeout=0).execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        print("no other writer can get in")
"""


@pytest.mark.parametrize(("options", "is_safe"), [({}, True), ({"transaction_mode": "DEFERRED"}, False)])
def test_a_transaction_that_has_read_can_still_enqueue(cluster, options, is_safe):
    (cluster.folder / "plain.py").write_text(SETTINGS.format(options=options))
    env = {"DJANGO_SETTINGS_MODULE": "plain", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}

    ran = cluster.python(READ_THEN_ASK, env)

    assert ran.returncode == 0, ran.stderr
    assert ("no other writer" in ran.stdout) is is_safe
