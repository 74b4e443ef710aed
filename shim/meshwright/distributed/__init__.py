"""Scripts that were written for many ranks, run as a world of one rank whose device is the cluster."""
