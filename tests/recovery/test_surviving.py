"""Errors that a script can catch, and go on from."""

from pathlib import Path

import pytest
from faults import settings
from jobs import ROOT, launch


@pytest.mark.parametrize(
    "options",
    [settings(parallel__data=2), settings(parallel__pipeline=2, recovery__snapshot_every="1ms")],
    ids=["data", "stages and snapshots"],
)
def test_a_script_survives_its_errors(options):
    cases = "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("surviving_cases.py")
    outcome = launch("--nodes", 2, *settings(memory__limit="48MiB"), *options, *cases, cwd=ROOT).succeeded()
    assert outcome.report["recoveries"] == []
    assert all(rank["peak_bytes"] <= 48 << 20 for rank in outcome.report["ranks"])
