"""Jobs whose plans rest on a cluster file, and on no measurement."""

from functools import partial
from pathlib import Path

import jobs

CLUSTER = Path(__file__).with_name("cluster.yaml")
launch = partial(jobs.launch, "--cluster", CLUSTER)
