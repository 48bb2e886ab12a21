"""Names for functions and classes that are the same in every process."""

import inspect
import sys
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path

_FUNCTION = "function:"
_LONGEST = 190


def module_name(thing: Callable[..., object]) -> str:
    if thing.__module__ != "__main__":
        return thing.__module__
    # A worker will import the script under its real name.
    script = sys.modules["__main__"]
    return script.__spec__.name if script.__spec__ else Path(getattr(script, "__file__", "__main__")).stem


def function_name(function: Callable[..., object]) -> str:
    """Return what stands for a def or a lambda in stored options."""
    name = f"{_FUNCTION}{module_name(function)}.{function.__qualname__}"[:_LONGEST]
    if "<" in function.__qualname__:  # Lambdas share a name, and so do the closures of one function.
        code = function.__code__
        constants = [each for each in code.co_consts if not inspect.iscode(each)]
        captured = inspect.getclosurevars(function).nonlocals, function.__defaults__
        traits = repr((code.co_code, code.co_names, code.co_varnames, constants, captured))
        name += f"#{blake2b(traits.encode(), digest_size=4).hexdigest()}"
    return name


def is_function(name: str) -> bool:
    return name.startswith(_FUNCTION)
