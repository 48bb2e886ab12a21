"""The connections that the settings describe, against real servers."""

import socket

import pytest
from django.contrib.auth.models import User
from django.core.mail import send_mail
from django.db import OperationalError, close_old_connections

from tests.support.servers import HOST

SEND_MAIL = """
import scheduler_project.setup
from django.core.mail import send_mail
send_mail("there", "text", None, ["ops@example.org"])
"""


@pytest.mark.once
def test_mail_goes_to_the_server_in_email_url(cluster, smtp):
    assert cluster.python(SEND_MAIL).stderr == ""
    smtp.stop()
    with pytest.raises(ConnectionRefusedError):
        send_mail("lost", "text", None, ["ops@example.org"])
    smtp.start()
    send_mail("here", "text", None, ["ops@example.org"])

    received = [(message["Subject"], message.recipients) for message in smtp.messages]
    assert received == [("there", ["ops@example.org"]), ("here", ["ops@example.org"])]


def test_nats_url_names_a_running_server(nats, settings):
    assert f"nats://{HOST}:{nats.port}" == settings.NATS_URL
    with socket.create_connection((HOST, nats.port)) as client:
        assert client.recv(4) == b"INFO"


@pytest.mark.postgres
def test_a_kept_connection_is_replaced_after_a_cut_or_a_crash(cluster, admin_user):
    assert cluster.postgres.cut_connections() >= 1
    with pytest.raises(OperationalError):
        User.objects.count()
    close_old_connections()
    assert User.objects.count() == 1

    cluster.postgres.restart("immediate")
    close_old_connections()

    assert User.objects.count() == 1
