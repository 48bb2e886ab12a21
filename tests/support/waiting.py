import time


def wait_until(condition, timeout=60):
    """Call `condition` until it returns something true, and return that."""
    return _wait(condition, True, timeout)


def wait_while(condition, timeout=60):
    """Call `condition` until it returns something false. A failure shows what it returned instead."""
    _wait(condition, False, timeout)


def _wait(condition, wanted, timeout):
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.01
    while bool(value := condition()) is not wanted:
        if time.monotonic() > deadline:
            raise AssertionError(f"Still {value!r} after {timeout} s: {condition}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
