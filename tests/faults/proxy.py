"""A TCP proxy on loopback, in front of a server of the tests, that can go down, hang or be slow."""

import contextlib
import re
import socket
import threading
import time


class Proxy:
    def __init__(self, target_port):
        self._target, self.port = ("127.0.0.1", target_port), 0
        self._listener, self._sockets = None, set()
        self._hanging, self._lock = False, threading.Lock()
        self.delay = 0.0  # before each request
        self.lose_answer_to = None  # once: the server gets a request with these bytes, and the client no answer
        self.requests = []  # "METHOD /path"
        self.held = threading.Event()  # something was sent into the hang
        self.up()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def up(self):
        if self._hanging:
            self._cut()
        self._hanging = False
        if self._listener is None:
            self._listener = socket.create_server(("127.0.0.1", self.port), backlog=128)
            self.port = self._listener.getsockname()[1]
            self._accepting = threading.Thread(target=self._accept, args=(self._listener,), daemon=True)
            self._accepting.start()

    def down(self):
        """Connections are refused, and those that are open are cut."""
        if listener := self._listener:
            self._listener = None
            socket.create_connection(("127.0.0.1", self.port)).close()  # wakes `accept`
            self._accepting.join()
            listener.close()
        self._cut()

    def hang(self):
        """Connections are taken, and never answered."""
        self._hanging = True

    def _cut(self):
        with self._lock:
            sockets, self._sockets = self._sockets, set()
        for one in sockets:
            _close(one)

    def _accept(self, listener):
        while self._listener is listener:
            client, _ = listener.accept()
            with self._lock:
                self._sockets.add(client)
            threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            lose = threading.Event()
            threading.Thread(target=self._answer, args=(server, client, lose), daemon=True).start()
            while data := client.recv(65536):
                if self._hanging:
                    self.held.set()
                    continue
                if request := re.match(rb"([A-Z]+ /[^ ?]*)\S* HTTP/1", data):
                    self.requests.append(request[1].decode())
                    time.sleep(self.delay)
                if self.lose_answer_to and self.lose_answer_to in data:
                    self.lose_answer_to = None
                    lose.set()
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)
        _close(client)

    def _answer(self, server, client, lose):
        with contextlib.suppress(OSError):
            while (data := server.recv(65536)) and not lose.is_set():
                client.sendall(data)
        if not self._hanging:
            _close(client)


def _close(one):
    with contextlib.suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
    one.close()
