"""`FullyShardedDataParallel` as a pass-through. It flattens nothing, so each kind of state dict is the full one."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as Wrapper
from torch.distributed.fsdp._common_utils import FSDP_PREFIX, FSDP_WRAPPED_MODULE, TrainingState, clean_tensor_name
from torch.distributed.utils import _replace_by_prefix, _to_kwargs
from torch.utils._pytree import tree_map_only

from meshwright._patches import assign, wrap
from meshwright.distributed._ddp import DEVICE
from meshwright.distributed._unit import Precision, Unit

State = dict[str, Any]


def install() -> None:
    wrap(Wrapper, "__init__", _init)
    for name, ours in {
        "forward": _forward,
        "apply": nn.Module.apply,
        "_apply": nn.Module._apply,
        "check_is_root": lambda self: True,
        "clip_grad_norm_": lambda self, *args, **kwargs: nn.utils.clip_grad_norm_(self.parameters(), *args, **kwargs),
        "no_sync": lambda self: contextlib.nullcontext(),
        "register_comm_hook": lambda self, state, hook: None,
        "summon_full_params": staticmethod(_with_plain_names),
        "optim_state_dict": staticmethod(_by_name),
        "full_optim_state_dict": staticmethod(lambda model, optim, *args, **kwargs: _by_name(model, optim)),
        "sharded_optim_state_dict": staticmethod(lambda model, optim, group=None: _by_name(model, optim)),
        "optim_state_dict_to_load": staticmethod(_by_number),
        "_optim_state_dict_to_load_impl": staticmethod(_numbered),
    }.items():
        assign(Wrapper, name, ours)


def _init(plain: Callable[..., None], self: Any, *args: object, **kwargs: object) -> None:  # noqa: ANN401
    given = inspect.signature(plain).bind(self, *args, **kwargs).arguments
    nn.Module.__init__(self)
    self.process_group = dist.distributed_c10d._get_default_group()
    self.rank, self.world_size, self.compute_device = 0, 1, DEVICE
    self.sharding_strategy = given.get("sharding_strategy") or fsdp.ShardingStrategy.FULL_SHARD
    self.cpu_offload = given.get("cpu_offload") or fsdp.CPUOffload()
    self.mixed_precision = policy = given.get("mixed_precision") or fsdp.MixedPrecision()
    self.training_state = TrainingState.IDLE
    self._use_orig_params, self._handle, self._device_mesh = True, None, None
    self._state_dict_type = fsdp.StateDictType.FULL_STATE_DICT
    self._state_dict_config, self._optim_state_dict_config = fsdp.FullStateDictConfig(), fsdp.FullOptimStateDictConfig()

    module = given["module"]
    for owner in module.modules():
        if any(each.is_meta for each in (*owner.parameters(recurse=False), *owner.buffers(recurse=False))):
            (given.get("param_init_fn") or _materialize)(owner)
    setattr(self, FSDP_WRAPPED_MODULE, module.to(DEVICE))
    ignored = {each for root in given.get("ignored_modules") or () for each in root.modules()}
    inner = {each for root in Wrapper.fsdp_modules(module) for each in root.modules()}
    own = [each for each in module.modules() if each not in ignored | inner]
    own = [each for each in own if not isinstance(each, tuple(policy._module_classes_to_ignore))]
    for buffer in (buffer for each in own for buffer in each.buffers(recurse=False)):
        if policy.buffer_dtype and buffer.is_floating_point():
            buffer.data = buffer.to(policy.buffer_dtype)
    if policy.param_dtype:
        inputs = policy.param_dtype if policy.cast_root_forward_inputs or policy.cast_forward_inputs else None
        places = [(each, name) for each in own for name in each._parameters]
        unit = Unit(places, {}, Precision(policy.param_dtype, inputs), DEVICE)
        unit.outlasts_forward = False
        unit.watch(self)
    self.register_state_dict_post_hook(_drop_prefix)
    self.register_load_state_dict_pre_hook(
        lambda _, state, prefix, *rest: _replace_by_prefix(state, prefix, prefix + FSDP_PREFIX)
    )


def _materialize(module: Any) -> None:  # noqa: ANN401
    module.to_empty(device=DEVICE, recurse=False)
    with torch.no_grad():
        module.reset_parameters()


def _forward(self: Wrapper, *inputs: object, **kwargs: object) -> object:
    if inputs or kwargs:
        (inputs,), (kwargs,) = _to_kwargs(inputs, kwargs, DEVICE, False)
    return self.module(*inputs, **kwargs)


def _drop_prefix(self: Wrapper, state: State, prefix: str, metadata: object) -> None:
    _replace_by_prefix(state, prefix + FSDP_PREFIX, prefix)
    if self._state_dict_config.offload_to_cpu:
        state.update({key: value.cpu() for key, value in state.items() if isinstance(value, torch.Tensor)})


@contextlib.contextmanager
def _with_plain_names(module: nn.Module, *args: object, **kwargs: object) -> Iterator[None]:
    """In this state PyTorch's `named_parameters` leaves the wrappers out."""
    states = {each: each.training_state for each in Wrapper.fsdp_modules(module)}
    for each in states:
        each.training_state = TrainingState.SUMMON_FULL_PARAMS
    try:
        yield
    finally:
        for each, state in states.items():
            each.training_state = state


def _names(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> list[str]:
    """In the order in which the optimizer numbers its weights."""
    names = {weight: clean_tensor_name(name) for name, weight in model.named_parameters()}
    return (
        [names[each] for group in optimizer.param_groups for each in group["params"]]
        if optimizer
        else [*names.values()]
    )


def _rekeyed(state: State, keys: dict[Any, Any]) -> State:
    groups = [group | {"params": [keys[key] for key in group["params"]]} for group in state["param_groups"]]
    return state | {"state": {keys[key]: entry for key, entry in state["state"].items()}, "param_groups": groups}


def _by_name(
    model: nn.Module, optim: torch.optim.Optimizer, optim_state_dict: State | None = None, group: object = None
) -> State:
    state = _rekeyed(optim_state_dict or optim.state_dict(), dict(enumerate(_names(model, optim))))
    offloads = Wrapper.get_state_dict_type(model).optim_state_dict_config.offload_to_cpu
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, state) if offloads else state


def _by_number(
    model: nn.Module,
    optim: torch.optim.Optimizer,
    optim_state_dict: State,
    is_named_optimizer: bool = False,
    load_directly: bool = False,
    group: object = None,
) -> State:
    state = _numbered(optim_state_dict, model, optim=optim)
    if load_directly:
        optim.load_state_dict(state)
    return state


def _numbered(
    optim_state_dict: State, model: nn.Module, optim: torch.optim.Optimizer | None = None, **_: object
) -> State:
    return _rekeyed(optim_state_dict, {name: number for number, name in enumerate(_names(model, optim))})
