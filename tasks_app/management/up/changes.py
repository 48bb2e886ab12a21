"""Noticing that code has changed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from django.core.management import CommandError


def checked_folders(given: Sequence[str] | None) -> list[Path]:
    """What `--reload` watches: the folders that follow it, or else the working directory."""
    if given is None:
        return []
    if not find_spec("watchfiles"):
        raise CommandError("--reload needs watchfiles: pip install 'django-belfry[reload]'")
    folders = [Path(each).resolve() for each in given or ["."]]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise CommandError(f"--reload cannot watch {missing[0]}, which is not a folder.")
    return folders


@contextmanager
def watching(folders: Sequence[Path], tell: Callable[[Path | OSError], None]) -> Iterator[None]:
    """On a thread, `tell` of one Python file of each burst of changes, or of why that is not possible."""
    from watchfiles import DefaultFilter, watch

    def is_code(change: object, path: str) -> bool:
        # The project itself may well lie below a folder with one of these names.
        inside = (Path(path).relative_to(folder) for folder in folders if Path(path).is_relative_to(folder))
        return path.endswith(".py") and any(ignored.isdisjoint(each.parts) for each in inside)

    def follow() -> None:
        try:
            for changes in watch(
                *folders, watch_filter=is_code, stop_event=over, ignore_permission_denied=True
            ):
                tell(Path(min(path for _, path in changes)))
        except OSError as error:
            tell(error)

    ignored, over = set(DefaultFilter.ignore_dirs), threading.Event()
    thread = threading.Thread(target=follow, name="belfry-changes")
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
