"""The tests that find nothing in the database mean something only if the search would have found it."""

import base64
import bz2
import gzip
import json
import pickle
import zlib

import pytest

from tasks_app.models import WorkerTask
from tests.support.dump import places_that_hold

MARK = 'Zürich "7f3a" 🔑'


def in_base64(raw):
    return json.dumps({"body": base64.b64encode(raw).decode()})


@pytest.mark.parametrize(
    "stored",
    [
        f"before {MARK} after",
        json.dumps(json.dumps({"text": MARK})),
        in_base64(pickle.dumps([MARK])),
        in_base64(zlib.compress(json.dumps(MARK).encode())),
        in_base64(gzip.compress(MARK.encode(), mtime=0)),
        in_base64(bz2.compress(MARK.encode())),
        base64.urlsafe_b64encode(in_base64(MARK.encode()).encode()).decode(),
    ],
    ids=["plain", "escaped twice", "pickle", "zlib", "gzip", "bz2", "base64 twice"],
)
def test_a_value_is_found_through_its_encodings(db, stored):
    WorkerTask.objects.create(type="any", output=stored)

    assert places_that_hold(MARK) == {"tasks_app_workertask.output"}
    assert places_that_hold("Geneva") == set()
