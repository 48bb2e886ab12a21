"""The folder for what Belfry keeps on this machine. Nothing in it is readable by other users."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured


@dataclass(frozen=True)
class Home:
    """Made on first use, so a deployment that configures every component needs no such folder."""

    path: Path

    def file(self, name: str) -> Path:
        with self._creating(name) as file, suppress(FileExistsError):
            file.touch(mode=0o600, exist_ok=False)
        return file

    def secret(self, name: str, size: int = 48) -> str:
        """Return `size` random bytes as text, which are the same from then on."""
        return self.remembered(name, secrets.token_urlsafe(size))

    def remembered(self, name: str, text: str) -> str:
        """Return the first text that was given under this name, even if several processes start at once."""
        with self._creating(name) as file:
            if not file.exists():
                with tempfile.NamedTemporaryFile("w", dir=self.path) as draft, suppress(FileExistsError):
                    draft.write(text)
                    draft.flush()
                    os.fsync(draft)  # A power cut must not leave an empty file.
                    file.hardlink_to(draft.name)  # Unlike a rename, a link never replaces the winner's.
            return file.read_text().strip()

    @contextmanager
    def _creating(self, name: str) -> Iterator[Path]:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield self.path / name
        except OSError as error:
            raise ImproperlyConfigured(
                f"Cannot use {self.path / name}: {error.strerror}. Set SCHEDULER_HOME to a writable folder."
            ) from None
