"""A process that runs functions under caps of memory and time, and is replaced when it dies."""

import faulthandler
import math
import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback

MEMORY_CAP = 3 << 30
#: Compiled pipelines are never freed, so a child that has grown to this much is replaced.
_RETIRING_KIB = 1 << 20
#: The time cap counts CPU seconds, which a busy machine does not stretch. A deadlock uses none.
_WALL_FACTOR = 15

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["onnx.reference.ops", "onnxruntime"])


class Died(Exception):
    """The process ended. The message has the end of its stderr."""


class Hung(Exception):
    """The call went past its time cap."""


class Interrupted(Hung):
    """It went past the cap, but came back at a Ctrl-C."""


class Raised(Exception):
    """The function raised. The message is its traceback."""


class Child:
    def __init__(self, *, interrupts):
        """With `interrupts`, a call gets a Ctrl-C at its cap, and as long again to obey it."""
        self._interrupts = interrupts
        self._process = None

    def call(self, seconds, function, *arguments):
        if self._process is None:
            self._start()
        self._log.truncate(0)
        try:
            self._pipe.send((seconds, function, arguments))
            if not self._pipe.poll(_WALL_FACTOR * seconds + 30 * self._is_new):
                os.kill(self._process.pid, signal.SIGXCPU)
                raise Hung(self._last_words())
            status, value, is_spent = self._pipe.recv()
        except (EOFError, ConnectionError):
            words = self._last_words()
            raise (Hung if self._status == -signal.SIGXCPU else Died)(words) from None
        self._is_new = False
        if is_spent:
            self.close()
        if status is not None:
            raise status(value)
        return value

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._status, self._process = self._process.exitcode, None
            self._pipe.close()
            self._log.close()

    def _start(self):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._pipe, theirs = _CONTEXT.Pipe()
        arguments = theirs, self._log.name, self._interrupts
        self._process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        self._is_new = True
        theirs.close()

    def _last_words(self):
        self._process.join(10)
        self._log.seek(0)
        words = self._log.read().decode(errors="replace").split("\nExtension modules")[0]
        self.close()
        return f"exit status {self._status}\n{words[-4000:]}"


def _serve(pipe, log, interrupts):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGXCPU, 2, chain=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPROF, lambda *_: signal.raise_signal(signal.SIGINT))
    _limit(resource.RLIMIT_CORE, 0)
    # Not the address space: drivers reserve far more of that than they use.
    _limit(resource.RLIMIT_DATA, MEMORY_CAP)
    while True:
        try:
            seconds, function, arguments = pipe.recv()
        except EOFError:
            return
        _limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + seconds * (1 + interrupts)))
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds * interrupts)
            answer = None, function(*arguments)
            signal.setitimer(signal.ITIMER_PROF, 0)
        except BaseException as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            status = Interrupted if isinstance(error, KeyboardInterrupt) else Raised
            answer = status, traceback.format_exc()
        _limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + 60))
        pipe.send((*answer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _RETIRING_KIB))


def _limit(kind, soft):
    resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))
