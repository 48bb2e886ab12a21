from xml.etree import ElementTree

import pytest
from django.contrib.auth.models import Permission, User

from tasks_app.models import ApiToken


@pytest.fixture
def account(db):
    """Make a user with some of Belfry's permissions, the password "right" and a `token`."""

    def account(login, *permissions, tenant=None, **fields):
        user = User.objects.create_user(login, password="right", **fields)
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
        user.token = ApiToken(user=user, name="test").issue()
        user.bearer = {"Authorization": f"Bearer {user.token}"}
        if tenant:
            tenant.members.add(user)
        return user

    return account


@pytest.fixture
def ada(account):
    return account(
        "ada", "use_control_api", "view_job", "access_all_tenants", first_name="Ada", last_name="Lovelace"
    )


@pytest.fixture
def api(client, ada):
    """Call the control API, as Ada unless told otherwise, and return its XML. None leaves a parameter out."""

    def call(method="get", headers=None, **parameters):
        parameters = {"do": 875, "login": "ada", "password": "right", **parameters}
        given = {name: value for name, value in parameters.items() if value is not None}
        response = getattr(client, method)("/.Node/", given, headers=headers)
        root = ElementTree.fromstring(response.content)
        assert response["Content-Type"] == "text/xml; charset=utf-8"
        assert (root.tag, root.findtext("code")) == ("response", str(response.status_code))
        tags = [child.tag for child in root]
        assert tags == ["code", "message"] or (
            tags == ["code", "message", "job"] and response.status_code == 200
        )
        return Reply(root)

    return call


class Reply:
    def __init__(self, root):
        self.code = int(root.findtext("code"))
        self.message = root.findtext("message")
        self.element = root.find("job")
        self.job = None if self.element is None else {child.tag: child.text or "" for child in self.element}
