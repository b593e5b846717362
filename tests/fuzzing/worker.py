"""The child process of the search. A fork costs more than a small model, so each serves many."""

import importlib
import os
import pickle
import sys
from importlib.util import find_spec

from tests import adapters

_MODELS_PER_FORK = 400


def _serve_some(answers):
    for _ in range(_MODELS_PER_FORK):
        if not sys.stdin.buffer.peek(1):
            os._exit(os.EX_NOINPUT)
        adapters._answer(answers, *pickle.load(sys.stdin.buffer))
    os._exit(0)


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for name in (name for names in adapters._PRELOADED.values() for name in names):
        if find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    while True:
        if (pid := os.fork()) == 0:
            _serve_some(answers)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == os.EX_NOINPUT:
            return
        if status:
            pickle.dump((f"the runtime crashed with status {status}", None), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
