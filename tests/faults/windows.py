"""Windows' rules for files in use, on Linux.

A file that is open or mapped cannot be replaced or deleted (WinError 5 and 32), and one that a
viewer such as Excel has open cannot be written either.
"""

import contextlib
import errno
import io
import os
from pathlib import Path
from unittest import mock

import psutil


@contextlib.contextmanager
def windows_sharing_rules():
    """Yields the set of paths that a viewer has open. This process's own files count too."""
    viewed, process = set(), psutil.Process()
    replace, unlink, open_file = os.replace, os.unlink, io.open

    def refuse_if_among(path, others):
        if os.path.realpath(path) in map(os.path.realpath, [*viewed, *others]):
            raise PermissionError(errno.EACCES, "Access is denied", str(path))

    def in_use():
        return [each.path for each in process.open_files() + process.memory_maps()]

    def checked_replace(source, target):
        for path in source, target:
            refuse_if_among(path, in_use())
        replace(source, target)

    def checked_unlink(path, *, dir_fd=None):
        if dir_fd is not None:
            path = Path(f"/proc/self/fd/{dir_fd}").readlink() / path
        refuse_if_among(path, in_use())
        unlink(path)

    def checked_open(file, mode="r", *arguments, **keywords):
        if set(mode) & set("wa+") and not isinstance(file, int):
            refuse_if_among(file, [])
        return open_file(file, mode, *arguments, **keywords)

    with (
        mock.patch.multiple(os, replace=checked_replace, unlink=checked_unlink),
        mock.patch.object(io, "open", checked_open),
    ):
        yield viewed
