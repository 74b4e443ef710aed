"""The CUDA stand-in for a device's `type` and `str()`, which scripts compare with "cuda" to choose their precision."""

import codecs
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import torch

from meshwright._imports import when_imported
from meshwright._patches import wrap
from meshwright.device._cuda import is_on, replace

# These run on any accelerator, and ask for CUDA in order to choose a kernel that only CUDA has.
PORTABLE_LIBRARIES = ("torch", "torchvision", "transformers", "diffusers", "trl", "meshwright")


class DeviceName(str):
    """Reads "mesh" or "mesh:0", and passes for "cuda" or "cuda:0" too. A set or dict takes it for the latter."""

    __slots__ = ()

    def _spellings(self) -> tuple[str, str]:
        return self.replace("mesh", "cuda"), self.replace("cuda", "mesh")

    def __eq__(self, other: object) -> bool:
        return other in self._spellings() if type(other) is str else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._spellings()[0])

    def __contains__(self, part: object) -> bool:
        return any(part in spelling for spelling in self._spellings())  # type: ignore[operator]

    def startswith(self, *args: Any) -> bool:  # noqa: ANN401
        return any(spelling.startswith(*args) for spelling in self._spellings())

    def _same(self, *_: object) -> Self:
        return self

    __str__ = __copy__ = __deepcopy__ = lower = _same

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """As plain text. This is the one function that gives any, of those that `torch.load` trusts."""
        return codecs.encode, (codecs.encode(self._spellings()[1], "rot_13"), "rot_13")


@functools.cache
def name_for(text: str, module: str) -> str:
    """What the module of that name is told."""
    return text if module.partition(".")[0] in PORTABLE_LIBRARIES else DeviceName(text)


def install() -> None:
    torch.ops.meshwright.rename_devices(f"{__name__}:{name_for.__name__}")
    when_imported("torch._dynamo.symbolic_convert", _trace_type)
    when_imported("torch._dynamo.utils", lambda module: module.common_constant_types.add(DeviceName))
    when_imported("yaml", _dump_as_text)
    # It brings to the CPU only the tensors whose device is of that type.
    when_imported(
        "torch.distributed.checkpoint.filesystem",
        lambda module: replace(module, "_get_available_device_type", lambda: "mesh"),
    )


def _trace_type(module: ModuleType) -> None:
    """Dynamo asks by itself, and compiled code must take the branch that eager code takes."""

    def load_attribute(plain: Callable[..., None], tx: Any, name: object) -> None:  # noqa: ANN401
        owner = tx.stack[-1]
        plain(tx, name)
        if name != "type" or not is_on() or not owner.is_python_constant():
            return
        if isinstance(device := owner.as_python_constant(), torch.device) and device.type == "mesh":
            # Dynamo hashes a text by its letters.
            told = name_for("cuda", str(tx.f_globals.get("__name__")))
            if isinstance(told, DeviceName):
                tx.stack[-1] = module.ConstantVariable.create(told)

    wrap(module.InstructionTranslatorBase, "_load_attr", load_attribute)


def _dump_as_text(yaml: ModuleType) -> None:
    for kind in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
        kind.add_representer(DeviceName, lambda dumper, name: dumper.represent_str(name._spellings()[1]))
