import re

import pytest
from django.contrib.admin.models import LogEntry

from tasks_app.models import ApiToken, Tenant

pytestmark = pytest.mark.once

TOKENS = "/admin/tasks_app/apitoken/"


def revoke(client, token):
    client.post(TOKENS, {"action": "revoke", "_selected_action": token.pk, "confirmed": "yes"})


def test_a_token_is_shown_once_and_can_be_revoked(admin_client, ada, api):
    assert "control character" in admin_client.post(f"{TOKENS}add/", {"name": "a\tb", "user": ada.pk}).text
    page = admin_client.post(f"{TOKENS}add/", {"name": "<b>deploys", "user": ada.pk})
    [secret] = re.findall(r"belfry_[\w-]{43}", page.text)
    token = ApiToken.objects.get(name="<b>deploys")

    assert "<b>deploys" not in page.text
    assert "no-store" in page["Cache-Control"]
    assert api(action="resume", password=secret).code == 200
    for path in (TOKENS, f"{TOKENS}{token.pk}/change/"):
        later = admin_client.get(path).text
        assert (token.hint in later, secret in later, token.digest in later) == (True, False, False)

    revoke(admin_client, token)
    assert api(action="resume", password=secret).code == 403
    assert LogEntry.objects.filter(object_id=token.pk).count() == 2


def test_others_manage_only_their_own_tokens(client, ada, account):
    tenant = Tenant.objects.create(name="acme")
    bob = account("bob", "add_apitoken", "view_apitoken", tenant=tenant, is_staff=True)
    adas = ApiToken.objects.get(user=ada)
    client.force_login(bob)

    client.post(f"{TOKENS}add/", {"name": "borrowed", "user": ada.pk})
    borrowed = ApiToken.objects.get(name="borrowed")
    assert borrowed.user == bob
    assert {token.user for token in client.get(TOKENS).context["cl"].result_list} == {bob}

    revoke(client, adas)
    revoke(client, borrowed)
    assert list(ApiToken.objects.exclude(revoked_at=None)) == [borrowed]
