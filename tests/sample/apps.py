import pkgutil
from importlib import import_module

from django.apps import AppConfig


class SampleConfig(AppConfig):
    """Tasks for tests. Every process of a test run loads every module of this package."""

    name = "tests.sample"

    def ready(self):
        for module in pkgutil.iter_modules([self.path]):
            import_module(f"{self.name}.{module.name}")
