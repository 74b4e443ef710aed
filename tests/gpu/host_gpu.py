"""The variables that give a machine host GPUs. As a program, it runs its arguments with four of them."""

import os
import sys
from pathlib import Path

PROGRAMS = Path(os.environ.get("MESHWRIGHT_BUILD_DIR", Path(__file__).parents[2] / "build" / "release")) / "bin"


def host_gpus(names, machine="a", driver=13000, programs=PROGRAMS):
    return {
        "LD_PRELOAD": str(programs.resolve() / "host_gpu" / "switch.so"),
        "HOST_GPUS": names,
        "HOST_GPU_MACHINE": machine,
        "HOST_GPU_DRIVER": str(driver),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        # Its kernels take long to compile, so they are kept from one run of the tests to the next.
        "XDG_CACHE_HOME": str(programs.resolve().parent / "host_gpu_cache"),
    }


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | host_gpus("H100,H100,H100,H100"))
