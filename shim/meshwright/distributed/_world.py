"""Process groups and device meshes, whatever backend and device they name. None opens a socket."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from meshwright._imports import when_imported
from meshwright._notice import notice
from meshwright._patches import assign, wrap, wrapped
from meshwright.device._cuda import translate
from meshwright.distributed import _ddp
from meshwright.distributed._group import BACKEND, OneRank, refuse_ranks


def install() -> None:
    dist.Backend.register_backend(BACKEND, lambda *_: OneRank(), devices=["cpu", "mesh"])
    for name, wrapper in ("init_process_group", _init), ("new_group", _new_group):
        ours = wrapped(getattr(dist, name), wrapper)
        for module in (dist, distributed_c10d, device_mesh):
            assign(module, name, ours)
    wrap(distributed_c10d, "_new_process_group_helper", _make_group)
    wrap(device_mesh.DeviceMesh, "__init__", _init_mesh)
    wrap(device_mesh.DeviceMesh, "_setup_world_group_and_device", _set_up_mesh)
    _ddp.install()
    when_imported("torch.distributed.tensor", _draw_as_on_one_device)
    when_imported("torch.distributed.fsdp", _replace_fsdp)


def _init(plain: Callable[..., None], *args: object, **kwargs: object) -> None:
    given: dict[str, Any] = inspect.signature(plain).bind(*args, **kwargs).arguments
    method = urlparse(given.pop("init_method", None) or "env://")
    for name in ("world_size", "rank"):
        in_environment = os.environ.get(name.upper()) if method.scheme == "env" and "store" not in given else None
        asked = given.get(name, -1)
        asked = int(parse_qs(method.query).get(name, [in_environment or -1])[0]) if asked == -1 else asked
        given[name] = int(name == "world_size")
        if asked not in (-1, given[name]):
            refuse_ranks(f"The script starts a process group with a {name.replace('_', ' ')} of {asked}")
    torch.mesh.set_device(None if str(given.get("device_id")) == "cpu" else given.get("device_id"))  # type: ignore[attr-defined]
    given |= {"store": dist.HashStore(), "device_id": None, "timeout": dist.default_pg_timeout}  # type: ignore[attr-defined]
    if str(given.get("backend")).lower() == dist.Backend.MPI:  # PyTorch would ask MPI for the ranks.
        given["backend"] = BACKEND
    plain(**given)
    notice(
        "the script's process group has one rank, whose device is the whole cluster. So the script's batch is now the "
        "global batch: multiply its size by the number of ranks that you used to run."
    )


def _new_group(
    plain: Callable[..., object], ranks: Sequence[int] | None = None, *args: object, **kwargs: object
) -> object:
    if ranks is not None and any(ranks):
        refuse_ranks(f"The script makes a group of the ranks {list(ranks)}")
    return plain(ranks, *args, **kwargs)


def _make_group(plain: Callable[..., Any], *args: object, **kwargs: object) -> object:
    """`get_backend` gives the name that was asked for, by which scripts choose their device."""
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    group, store = plain(**given | {"backend": BACKEND, "device_id": None})
    if isinstance(group, OneRank):
        group._device_types = torch.device("cpu"), torch.device("mesh")
        distributed_c10d._world.pg_map[group] = given["backend"], store
    return group, store


def _init_mesh(plain: Callable[..., None], mesh: object, device_type: str, *args: object, **kwargs: object) -> None:
    plain(mesh, translate("".join(device_type)), *args, **kwargs)


def _set_up_mesh(plain: Callable[..., object], mesh: device_mesh.DeviceMesh) -> object:
    if mesh.size() > 1:
        refuse_ranks(f"The script makes a device mesh of {mesh.size()} devices")
    return plain(mesh)


def _draw_as_on_one_device(_: ModuleType) -> None:
    """DTensor would move a CUDA generator's offset for each rank."""
    for name in ("_random", "_dispatch"):
        assign(sys.modules[f"torch.distributed.tensor.{name}"], "is_rng_supported_mesh", lambda mesh: False)


def _replace_fsdp(_: ModuleType) -> None:
    from meshwright.distributed import _fsdp, _fully_shard

    _fsdp.install()
    _fully_shard.install()
