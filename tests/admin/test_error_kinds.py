"""Which failures the admin puts in one group."""

import re

import pytest

from tasks_app import testing
from tasks_app.operations.monitoring.error_kinds import ErrorKinds
from tests.sample.basics import fail
from tests.support.pages import ROOT, read

pytestmark = pytest.mark.once


def kind(template, value):
    return ErrorKinds().of(template.format(value))


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("No such customer: '{}'", ["cus_Nf8aXq2", "cus_9bQ1", "cus_NffrFeUfNVb"]),
        ("SMTPRecipientsRefused: {{'{}': (550, b'No')}}", ["ada@example.com", "b.o+b7@mail.example.org"]),
        ("Cannot reach {}, giving up", ["10.0.0.7", "192.168.1.20:5432", "fe80::a:b", "db-3"]),
        ("<Session object at {}> is closed", ["0x7f3a9c", "0x10ab"]),
        ("Order {} not found", ["404", "503", "1,077", "A-17", "3f2b8c1e-aaaa-4bbb-8ccc-0123456789ab"]),
        ("KeyError: {}", ["404", "503"]),
        ("The discount code {} is used up", ["10", "2024"]),
        ("404 Client Error: Not Found for url: https://example.com/{}", ["users/ada", "users/7?full=yes"]),
        ("No such file: '/srv/{}'", ["ada.csv", "2027/bob.csv"]),
        ("Order {} is refused: " + "for a long reason " * 20, ["7", "1234567890123"]),
    ],
)
def test_particulars_make_no_difference(template, values):
    assert len({kind(template, value) for value in values}) == 1


@pytest.mark.parametrize(
    "template",
    [
        "RuntimeError: HTTP {} from the gateway for order 7",
        "HTTP/1.1 {}",
        "urllib.error.HTTPError: HTTP Error {}: No",
        "requests.exceptions.HTTPError: {} Server Error: No for url: https://example.com/7",
        "httpx.HTTPStatusError: Server error '{} No' for url 'https://example.com'",
        "aiohttp.ClientResponseError: {}, message='No'",
        "ClientError: An error occurred ({}) when calling the HeadObject operation",
        'The gateway said {{"status":{},"id":"a1"}}',
        "Failed with status_code={}.",
        "Command 'x' returned non-zero exit status {}.",
        "OSError: [Errno {}] No",
        "Http{}: No",
    ],
)
def test_a_code_does(template):
    assert kind(template, 503) != kind(template, 404)


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("{}: No", ["S3Error", "EC2Error"]),
        ("KeyError: '{}'", ["order_id", "customer_id"]),
        ("Timeout at https://{}/orders", ["pay.example.com", "mail.example.com"]),
    ],
)
def test_so_do_names_and_hosts(template, values):
    assert len({kind(template, value) for value in values}) == len(values)


def test_a_group_holds_and_acts_on_one_status_whatever_the_customer(admin_client):
    codes = [503] * 5 + [404] * 3 + [401]
    fail.enqueue_many(
        {"message": f"HTTP {code} for cus_Nf{n}aX{'qz'[n % 2]}"} for n, code in enumerate(codes)
    )
    testing.run_due(allow_failures=True)

    page = read(admin_client, "taskrun/failures/")

    groups = re.findall(r'like=(\d+)">(\d+) .*?HTTP (\d+)', page, re.DOTALL)
    assert [group[1:] for group in groups] == [("5", "503"), ("3", "404"), ("1", "401")]
    assert len(admin_client.get(f"{ROOT}taskrun/?like={groups[1][0]}").context["cl"].result_list) == 3
