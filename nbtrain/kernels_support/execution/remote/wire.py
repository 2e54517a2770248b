"""Messages over a pair of pipes. Each is a JSON object with any bytes after it, so reading one executes nothing."""

import json
import os
import select
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
_SIZES = struct.Struct("!IQ")
_MOST_BYTES, _READ_BYTES, _TICK_SECONDS = 1 << 31, 1 << 20, 0.2


class Wire:
    def __init__(
        self, reading: int, writing: int, patience: float | None = None, tick: Callable[[], None] = lambda: None
    ) -> None:
        """It raises TimeoutError once nothing has moved for `patience` seconds, and calls `tick` while it waits."""
        self._reading, self._writing, self._patience, self.tick = reading, writing, patience, tick
        self._received = bytearray()
        self.sending = threading.RLock()

    def send(self, message: Message, content: bytes = b"") -> None:
        head = json.dumps(message).encode()
        self.write(_SIZES.pack(len(head), len(content)) + head + content)

    def receive(self) -> tuple[Message, bytes]:
        """An interruption loses nothing, since a message is taken only once it is whole."""
        while len(self._received) < _SIZES.size:
            self._wait()
        head, content = _SIZES.unpack_from(self._received)
        if head + content > _MOST_BYTES:
            raise EOFError("What came is no message.")
        while len(self._received) < _SIZES.size + head + content:
            self._wait()
        whole = self._take(_SIZES.size + head + content)
        return dict(json.loads(whole[_SIZES.size : _SIZES.size + head])), whole[_SIZES.size + head :]

    def has_news(self) -> bool:
        return bool(self._received or select.select([self._reading], [], [], 0)[0])

    def write(self, content: bytes) -> None:
        with self.sending:
            rest = memoryview(content)
            while rest:
                if self._patience is None or self._wait(to_write=True):
                    rest = rest[os.write(self._writing, rest) :]

    def line(self) -> bytes:
        while b"\n" not in self._received:
            self._wait()
        return self._take(self._received.index(b"\n") + 1)

    def _take(self, count: int) -> bytes:
        taken = bytes(self._received[:count])
        del self._received[:count]
        return taken

    def _wait(self, *, to_write: bool = False) -> bool:
        """Wait until something has come or can be written, and say whether it can be."""
        began = time.monotonic()
        while True:
            self.tick()
            readable, writable, _ = select.select([self._reading], [self._writing] * to_write, [], _TICK_SECONDS)
            if readable:
                if not (more := os.read(self._reading, _READ_BYTES)):
                    raise EOFError
                self._received += more
            if readable or writable:
                return bool(writable)
            if self._patience and time.monotonic() - began > self._patience:
                raise TimeoutError(f"It has been silent for {self._patience:g} s.")
