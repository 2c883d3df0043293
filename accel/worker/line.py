"""A Dask connection that has been taken from its event loop, for plain blocking messages.

A call through Dask's handlers wakes four threads and costs more than a GPU's pass over a million
rows. On a line, the thread that asks and the thread that answers talk to each other. It keeps the
connection's port and TLS.
"""

import selectors
import socket
import time
import weakref
from contextlib import suppress

from distributed.comm.tcp import TCP

LENGTH_BYTES = 8
# A GPU's iterations are about this short, and leave the processor nothing else to do.
WATCH_SECONDS = 0.005


class Line:
    def __init__(self, comm: TCP) -> None:
        """Call it on the connection's event loop, with no message under way."""
        stream = comm.stream
        assert stream is not None
        stream.io_loop.remove_handler(stream.socket)
        # Dask closes a stand-in, because a TLS socket cannot be duplicated.
        self._socket, stream.socket = stream.socket, socket.socket()
        comm.abort()
        self._socket.setblocking(True)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # An answer may wait long for its turn to be read.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        self._incoming = self._socket.makefile("rb")
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        parts = (self._selector, self._incoming, self._socket)
        self._closers = [weakref.finalize(self, part.close) for part in parts]

    def set_patience(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def send(self, message: bytes) -> None:
        self._socket.sendall(len(message).to_bytes(LENGTH_BYTES) + message)

    def watch(self, since: float) -> None:
        """Poll briefly for a message. A thread that sleeps instead wakes late, to cold caches."""
        while time.monotonic() < since + WATCH_SECONDS and not self._selector.select(0):
            pass

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(LENGTH_BYTES)))

    def cut(self) -> None:
        """Make both ends' sending and receiving fail, from any thread."""
        with suppress(OSError):
            # A TLS socket's own method would also make later sends unencrypted.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        for closer in self._closers:
            closer()

    def _read(self, count: int) -> bytes:
        data = self._incoming.read(count)
        if len(data) < count:
            raise ConnectionResetError("the line was cut")
        return data
