from functools import partial

import pytest
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Permission
from django.test import Client

from tasks_app.models import Tenant
from tests.support import browser


@pytest.fixture
def staff(db):
    """Return a client that is logged in with these permissions. `view` and `everything` stand for many."""

    def log_in(*codenames, tenant=None):
        users = get_user_model().objects
        user = users.create_user(f"user{users.count()}", is_staff=True)
        ours = Permission.objects.filter(content_type__app_label="tasks_app")
        user.user_permissions.add(*Permission.objects.filter(codename__in=codenames))
        for word, prefix in {"view": "view_", "everything": ""}.items():
            if word in codenames:
                user.user_permissions.add(*ours.filter(codename__startswith=prefix))
        if tenant:
            Tenant.objects.get_or_create(name=tenant)[0].members.add(user)
        client = Client()
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def in_browser(cluster, admin_client):
    """Call a function with a logged-in page."""
    browser.chromium()
    return partial(browser.visit, cluster.web().url, admin_client.session.session_key)
