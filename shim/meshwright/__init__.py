"""Meshwright trains a single-device PyTorch script on many devices. Start one with `meshwright launch`."""

import os


def _autoload() -> None:
    """PyTorch calls this at the end of its own import, in every process. Only a launched script gets the device."""
    ticket = os.environ.get("MESHWRIGHT_TICKET")
    if ticket:
        from meshwright._install import install

        install(ticket)
