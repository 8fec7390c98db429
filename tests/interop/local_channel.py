"""A client's side of proto/shm/local_channel.h, with nothing to stop its misuse."""

import contextlib
import fcntl
import mmap
import os
import socket
import struct
import time

from stubs import worker

from client import PATIENCE

OPEN, SHARE, WAKE = 1, 2, 3
RING_BYTES = 512 << 10
CHANNEL_BYTES = (2 << 20) + (1 << 30)

# Offsets within a ring, and of the rings.
WRITTEN, READ, BYTES = 0, 64, 192
REQUESTS, REPLIES = 0, BYTES + RING_BYTES


def memfd(size, sealed=True):
    fd = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    if sealed:
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return os.fdopen(fd, "r+b")


def connect(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(path)
    return connection


def send_note(connection, kind, value=0, file=None):
    fds = [file.fileno()] if file else []
    socket.send_fds(connection, [struct.pack("<QQ", kind, value)], fds)


class LocalChannel:
    """Never passes enough through a ring to reach its end."""

    def __init__(self, path):
        self.socket = connect(path)
        with memfd(CHANNEL_BYTES) as file:
            self._memory = mmap.mmap(file.fileno(), CHANNEL_BYTES)
            send_note(self.socket, OPEN, file=file)
        # Unlike the struct module, a view moves each counter in one step.
        self._words = memoryview(self._memory).cast("Q")
        self._written = self._read = 0

    def close(self):
        self.socket.close()

    def poke(self, offset, value):
        self._words[offset // 8] = value
        # A daemon that was awake may have hung up already.
        with contextlib.suppress(ConnectionError):
            send_note(self.socket, WAKE)

    def write(self, raw):
        start = REQUESTS + BYTES + self._written
        self._memory[start : start + len(raw)] = raw
        self._written += len(raw)
        self.poke(REQUESTS + WRITTEN, self._written)

    def send(self, data=b"", **fields):
        message = worker.Request(**fields).SerializeToString()
        self.write(struct.pack("<II", len(message), len(data)) + message + data)

    def receive(self, kind):
        """Skips to the next reply of `kind`, and returns that part of it."""
        while True:
            size, data_size = struct.unpack("<II", self._take(8))
            reply = worker.Reply.FromString(self._take(size))
            self._take(data_size)
            if reply.HasField(kind):
                return getattr(reply, kind)

    def _take(self, size):
        deadline = time.monotonic() + PATIENCE
        while self._words[(REPLIES + WRITTEN) // 8] < self._read + size:
            if time.monotonic() > deadline:
                raise TimeoutError("The daemon does not reply.")
            time.sleep(0.001)
        start = REPLIES + BYTES + self._read
        self._read += size
        return self._memory[start : start + size]
