"""Values are stored as data, so they come back as their registered class and not as a subclass of it."""


def overridden(subclass: type, base: type) -> str:
    """Name the methods of `base` that `subclass` replaces, leaving out constructors and the like."""
    added = (vars(each) for each in subclass.__mro__ if each not in base.__mro__)
    methods = {name for members in added for name, value in members.items() if hasattr(value, "__get__")}
    return ", ".join(sorted(name for name in methods if hasattr(base, name) and not name.startswith("__")))
