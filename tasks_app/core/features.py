"""Loading the modules that plug into the engine, such as jobs and failure mail, once something needs them.

A process that only enqueues tasks never does. Whoever reads what those modules register calls `load` first.
"""

from importlib import import_module

waiting: list[str] = []  # The app names them when it is ready.


def load() -> None:
    """A thread that comes while another is loading waits for it, at Python's lock on each module."""
    for module in [*waiting]:
        import_module(module)
    waiting.clear()
