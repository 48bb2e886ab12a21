"""What one attempt has logged: its first lines and its last, in bounded memory."""

import threading
from collections import deque

from tasks_app import conf
from tasks_app.core import encryption
from tasks_app.core.masking import masked_text


class TaskLog:
    def __init__(self, stored_arguments: str, earlier: str | None = None, *, encrypt: bool = False) -> None:
        self.arguments, self._encrypts = stored_arguments, encrypt
        self._head = [earlier] if earlier else []
        self._tail: deque[str] = deque()
        self._edge = self._room_in_head = self._room_in_tail = conf.OUTPUT_EDGE_BYTES.value
        self._left_out = 0
        self._lock = threading.RLock()

    def add(self, line: str) -> None:
        if len(line) > self._edge // 2:
            line = masked_text(line, self.arguments, edge=self._edge // 4 + 1)
        with self._lock:
            self._room_in_head -= len(line) + 1
            if self._room_in_head >= 0:
                self._head.append(line)
                return
            self._tail.append(line)
            self._room_in_tail -= len(line) + 1
            while self._room_in_tail < 0 and len(self._tail) > 1:
                self._room_in_tail += len(self._tail.popleft()) + 1
                self._left_out += 1

    def text(self) -> str:
        """Masked, and fit to be stored."""
        with self._lock:
            gap = [f"[… {self._left_out:,} lines left out …]"] if self._left_out else []
            lines = [*self._head, *gap, *self._tail]
        if encryption.is_encrypted(text := "\n".join(lines)):  # It has come back from a start mark.
            return text
        text = masked_text(text, self.arguments)
        return encryption.encrypt(text) if self._encrypts else text
