"""Gives libFuzzer the reader of a checkpoint's manifest, which is Python. It may raise a CheckpointError alone."""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["meshwright.checkpoint._manifest"]):
    from meshwright.checkpoint import _manifest


def read(data):
    with contextlib.suppress(_manifest.CheckpointError):
        _manifest.parse(data, "manifest.json")


atheris.Setup(sys.argv, read)
atheris.Fuzz()
