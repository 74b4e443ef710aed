"""The PyTorch that this package was built for, and the one beside it. Importing PyTorch would take too long."""

import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path

TESTED_RELEASES = ("2.11", "2.14", "2.16")


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: int  # Its major version, or 0.

    @property
    def release(self) -> str:
        return ".".join(self.version.split(".")[:2])

    def __str__(self) -> str:
        return f"PyTorch {self.version}" + (f" with CUDA {self.cuda}" if self.cuda else "")


def built_for() -> Torch:
    version, cuda = Path(__file__).with_name("torch_version.txt").read_text().split()
    return Torch(version, int(cuda))


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError(f"Meshwright was built for {built_for()}, but this Python has no PyTorch.")
    return Path(spec.origin).parent


def require_matching_torch() -> None:
    facts = runpy.run_path(str(torch_folder() / "version.py"))
    built, found = built_for(), Torch(facts["__version__"], int((facts["cuda"] or "0").split(".")[0]))
    if built.release != found.release or len({built.cuda, found.cuda} - {0}) > 1:
        raise ImportError(
            f"Meshwright was built for {built}, but this is {found}. Install the wheel that "
            f"`scripts/wheel --torch {found.release}` makes, or build it again with "
            "`pip install --no-build-isolation --no-cache-dir`."
        )


def untested_notice() -> str | None:
    release = built_for().release
    if release in TESTED_RELEASES:
        return None
    return f"PyTorch {release} is untested. The tested releases are {', '.join(TESTED_RELEASES)}."


def library_folders() -> list[Path]:
    """Those that a worker links, which need not lie in the same site-packages as this."""
    torch = torch_folder()
    of_cuda = (found for name in ("cudart", "nvrtc") for found in torch.parent.glob(f"nvidia/*/lib/lib{name}.so.*"))
    return list(dict.fromkeys(library.resolve().parent for library in (torch / "lib" / "libc10.so", *of_cuda)))
