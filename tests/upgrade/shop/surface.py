"""All that a program can name in this version of Belfry, in a form that can be compared with another's."""

import argparse
import inspect
import sys
from contextlib import suppress
from importlib import import_module
from unittest.mock import Mock

from django.apps import apps
from django.core.checks import run_checks
from django.core.management import get_commands, load_command_class

from tasks_app import conf

MODULES = (
    *("tasks_app", "tasks_app.signals", "tasks_app.exceptions", "tasks_app.schedules", "tasks_app.models"),
    *("tasks_app.jobs", "tasks_app.jobs.records", "tasks_app.task_groups", "tasks_app.scheduler_db"),
    *("tasks_app.workflows", "tasks_app.testing", "tasks_app.beat", "tasks_app.django_tasks_backend"),
)
# These are not imported by programs, which get them from a call.
RETURNED = "WorkflowHandle", "Flow", "CurrentTask", "TaskOptions"


def describe():
    """Each entry is a path, such as ["tasks_app.jobs", "run", "by"], whose last word is the name."""
    sys.modules["tqdm"] = (
        Mock()
    )  # The releases' commands import it, and the present code does not install it.
    entries = []
    for module in map(import_module, MODULES):
        for name in getattr(module, "__all__", None) or _own_names(module):
            entries += _of_value([module.__name__, name], getattr(module, name))
    for kind in _all_subclasses(object):
        if kind.__name__ in RETURNED and _is_ours(kind):
            entries += _of_value(["class", kind.__name__], kind)
    for model in apps.get_app_config("tasks_app").get_models():
        entries += [["field", model.__name__, field.name] for field in model._meta.get_fields()]
    for name, app in get_commands().items():
        if app in ("tasks_app", "scheduler_project"):
            entries += _of_parser(["command", name], load_command_class(app, name).create_parser("", name))
    run_checks()  # A setting is declared by the module that uses it, and the checks load those.
    return entries + [["setting", name] for name in conf.declared]


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("tasks_app")


def _own_names(module):
    """Without `__all__`, a module offers what it defines, but not what it imports."""
    for name, value in vars(module).items():
        is_code = inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)
        if not name.startswith("_") and (not is_code or getattr(value, "__module__", "") == module.__name__):
            yield name


def _all_subclasses(kind):
    return {each for child in type.__subclasses__(kind) for each in (child, *_all_subclasses(child))}


def _of_value(path, value):
    yield path
    if not _is_ours(value):
        return
    if inspect.isclass(value):
        for name in dir(value):
            if not name.startswith("_"):
                member = inspect.getattr_static(value, name)
                yield from [[*path, name]] if inspect.isclass(member) else _of_value([*path, name], member)
    with suppress(TypeError, ValueError):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            if parameter.name == "self":
                continue
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield [*path, f"argument {place}", parameter.name]
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                yield [*path, "keyword", parameter.name]


def _of_parser(path, parser):
    yield path
    for action in parser._actions:
        yield from ([*path, option] for option in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _of_parser([*path, name], child)
