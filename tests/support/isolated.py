"""A reader's folder to run in, and work that a fresh interpreter can import."""

import os
import textwrap
from pathlib import Path

from ampteach.diagnose.bisect.isolation import scratch
from ampteach.diagnose.bisect.isolation.guard import guarded

LARGE = b"x" * (scratch.SMALL_FILE + 1)


def make(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def state(root):
    """All that a write could change below `root`."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            status = path.lstat()
            content = path.read_bytes() if path.is_file() else None
            found[path] = status.st_mode, status.st_mtime_ns, status.st_nlink, content
    return found


def execute(source, **names):
    exec(compile(textwrap.dedent(source), "train.py", "exec"), names)
    return 0


def execute_guarded(area, source, **names):
    with guarded(area, whole_process=True):
        return execute(source, **names)
