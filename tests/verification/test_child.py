import os
import sys
import time

import pytest

from circleopt.verification.child import Child, RunError


@pytest.mark.parametrize(
    ("call", "seconds", "message", "timed_out"),
    [
        ((os._exit, 3), 120, "the runtime crashed with status 3", False),
        ((sys.exit, "no room"), 120, "the runtime crashed with status 1: no room", False),
        ((time.sleep, 600), 0.1, "the runtime took over 0.1 s", True),
        ((next, iter(())), 120, "StopIteration", False),
    ],
    ids=["crash", "last words", "hang", "exception"],
)
def test_failure_is_a_message_and_the_next_call_works(call, seconds, message, timed_out):
    with Child() as child:
        with pytest.raises(RunError) as failure:
            child.call(*call, seconds=seconds)
        assert (str(failure.value), failure.value.timed_out) == (message, timed_out)
        assert child.call(abs, -2) == 2
