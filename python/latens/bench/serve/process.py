"""An object in a child process, whose methods the parent calls. The child never outlives the parent."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

_PATIENCE_S = 1800  # a first start may compile kernels
_REASON_LENGTH = 400


class DoesNotFitError(Exception):
    """The engine cannot take this row, but can go on to others."""


class EngineError(Exception):
    """The engine has ended, for this reason."""


class Child:
    """Holds `Engine()` of `module`. Each `send` has one `receive`, and so has the child's own start."""

    def __init__(self, module: str, environment: dict[str, str], log: Path) -> None:
        self._connection, theirs = Pipe()
        self._log = log
        code = f"from {__name__} import serve; serve({module!r}, {theirs.fileno()})"
        with theirs, log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # one signal then ends its compilers too
            )

    def send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why
            self._connection.send((method, arguments))

    def receive(self) -> Any:
        try:
            answered = self._connection.poll(_PATIENCE_S)
            result = self._connection.recv() if answered else EngineError(f"no answer in {_PATIENCE_S} s")
        except (EOFError, ConnectionError):
            self.close()
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            result = EngineError(f"ended with status {self._process.returncode}: {last[:_REASON_LENGTH]}")
        if isinstance(result, EngineError):
            self.close()
        if isinstance(result, Exception):
            raise result
        return result

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        """Returns once the child's memory is free."""
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._connection.close()


def serve(module: str, descriptor: int) -> None:
    """The child's whole life."""
    threading.Thread(target=_follow_the_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        engine = importlib.import_module(module).Engine()
        connection.send(None)
        while True:
            method, arguments = connection.recv()
            try:
                connection.send(getattr(engine, method)(*arguments))
            except DoesNotFitError as refusal:
                connection.send(refusal)
    except Exception as error:
        traceback.print_exc()
        with contextlib.suppress(ConnectionError):
            connection.send(
                EngineError(" ".join(f"{type(error).__name__}: {error}".split())[:_REASON_LENGTH])
            )
    os.killpg(0, signal.SIGKILL)


def _follow_the_parent() -> None:
    os.read(0, 1)  # nothing is ever written, so this returns when the parent ends, however it does
    os.killpg(0, signal.SIGKILL)
