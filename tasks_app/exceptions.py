"""The errors that Belfry raises, all of one family."""


class BelfryError(Exception):
    """Something that Belfry refuses or cannot do. The message names the cause in one line."""


class InvalidInput(BelfryError, ValueError):
    """A value that Belfry cannot accept. Nothing was stored."""
