"""A process that has imported everything, and forks a trainer for each request. That saves seconds a trainer.

A trainer runs its script as this process's main program, so that it exits as any Python process does.
"""

import gc
import json
import os
import runpy
import signal
import sys


def serve():
    """Returns in a trainer, with its request."""
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            return request
        print(json.dumps(answer), flush=True)
    sys.exit()


def become(request):
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have started the tests with it ignored
    sys.argv = ["trainer.py"]


if __name__ == "__main__":
    from tests.faults import script

    script.warm_up(sys.argv[1])
    gc.freeze()
    become(serve())
    runpy.run_path("trainer.py", init_globals=script.prepare(), run_name="__main__")
