"""Calls that are made while the project's modules load, as from `wsgi.py`.

A web server may fork after that, and some do it without running Python's hooks for forks. Its processes would
then share whatever such a call has left open: a database session, a socket, or a lock that a thread held.
"""

import inspect


def is_loading() -> bool:
    """Whether a module is being imported. It walks the stack, so ask only before opening something."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_back
        is_module = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        # uWSGI and mod_wsgi run the file from C. Code that a shell runs with `exec` has neither caller.
        if is_module and (caller is None or caller.f_globals.get("__name__") == "importlib._bootstrap"):
            return True
        frame = caller
    return False
