"""Stops a job between two changes to files, as a kill would."""

import gc
import os
from contextlib import suppress

import pytest


class Kill(BaseException):
    pass


def kill_after(count, job):
    """Runs `job` until so many changes are done, and says how many were. None follows a kill."""
    done = []

    def guarded(change):
        def wrapped(*arguments, **options):
            if len(done) >= count:
                raise Kill
            done.append(arguments[0])
            return change(*arguments, **options)

        return wrapped

    with pytest.MonkeyPatch.context() as patch, suppress(Kill):
        for name in ("replace", "rename", "rmdir", "unlink", "fsync"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        job()
    if len(done) >= count:
        gc.collect()  # a dead process holds no lock
    return len(done)
