"""Using the admin's pages through Django's test client, as a browser would."""

import re
from html import unescape
from html.parser import HTMLParser

ROOT = "/admin/tasks_app/"


def read(client, path, status=200):
    response = client.get(path if path.startswith("/") else ROOT + path, follow=True)
    assert response.status_code == status, path
    assert "e=1" not in response.request["QUERY_STRING"].split("&"), (
        f"{path} has a filter that is not understood"
    )
    return unescape(response.text)


def post(client, path, fields=None):
    return client.post(ROOT + path, fields, follow=True)


def act(client, model, action, *rows, **extra):
    fields = {"action": action, "_selected_action": [getattr(row, "pk", row) for row in rows], **extra}
    return unescape(post(client, f"{model}/", fields).text)


def confirm(client, page, **answers):
    """Say yes on a confirmation, and return the page that follows."""
    form, content = _Form(), page.partition('<div id="page"')[2]
    form.feed(content)
    [path] = re.findall(r'<form method="post" action="([^"]*)">', content)
    return unescape(client.post(path, form.values | {"confirmed": "", **answers}, follow=True).text)


def form_of(client, path):
    """What a browser would send if the page's form were saved untouched."""
    response = client.get(path if path.startswith("/") else ROOT + path)
    assert response.status_code == 200
    form = _Form()
    form.feed(response.text)
    return form.values


class _Form(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values = {}
        self._open = None
        self._in_template = False

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self._in_template |= tag == "template"
        if self._in_template:
            return
        if tag in ("textarea", "select"):
            self._open, self._name = tag, given["name"]
            self.values[self._name] = []
        elif tag == "option" and self._open and ("selected" in given or not self.values[self._name]):
            self.values[self._name] = [given["value"]]
        elif tag == "input" and "name" in given and (given["type"] != "checkbox" or "checked" in given):
            usual = "on" if given["type"] == "checkbox" else ""
            self.values.setdefault(given["name"], []).append(given.get("value", usual))

    def handle_data(self, text):
        if self._open == "textarea":
            self.values[self._name] = [text.removeprefix("\n").replace("\n", "\r\n")]

    def handle_endtag(self, tag):
        self._in_template &= tag != "template"
        if tag == self._open:
            self._open = None
