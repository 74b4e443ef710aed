"""What the planner has made of the script."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Plan:
    """The predicted figures in `summary`, and in `details` each op under its module, with its shape, SBP and ranks."""

    summary: str
    details: str

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{self.details}"


def last_plan() -> Plan | None:
    """The plan that last ran a matmul, convolution or attention. None before any has, and without a cluster."""
    if "meshwright.device._device" not in sys.modules:
        return None
    from meshwright import _recorder

    texts = _recorder.describe_last_plan()
    return Plan(*texts) if texts else None
