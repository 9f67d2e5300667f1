"""What the runner and its workers share: where they meet, and how a worker is ended."""

import contextlib

import psutil

HOST = "127.0.0.1"
PORT_VARIABLE, KEY_VARIABLE = "COMPILEFAST_RUNNER_PORT", "COMPILEFAST_RUNNER_KEY"


def kill_tree(root: psutil.Process) -> list[psutil.Process]:
    """Kill its descendants, such as Inductor's compilers, and then it. Returns the descendants."""
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = root.children(recursive=True)
    for process in (*descendants, root):
        with contextlib.suppress(psutil.Error):
            process.kill()
    return descendants
