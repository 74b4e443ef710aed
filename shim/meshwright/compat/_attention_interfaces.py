"""`varlen_attn`, attention on jagged tensors and flash-attn's functions, which all need CUDA, on the packed op."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright._imports import when_imported
from meshwright._patches import wrap
from meshwright.compat._packed_attention import Sequences, attend
from meshwright.device._cuda import refuse

Arguments = dict[str, Any]

_FLASH_MODULES = ("flash_attn", "flash_attn.flash_attn_interface", "flash_attn.cute", "flash_attn_interface")
_FLASH_FUNCTIONS = [
    f"flash_attn{kind}{packing}_func" for kind in ("", "_varlen") for packing in ("", "_kvpacked", "_qkvpacked")
]
# Of flash-attn's arguments, these are followed, or only tune its kernels. Any other must keep its default.
_FLASH_ARGUMENTS = """q k v kv qkv cu_seqlens cu_seqlens_q cu_seqlens_k max_seqlen max_seqlen_q max_seqlen_k seqused_k
    dropout_p softmax_scale causal window_size softcap deterministic num_splits pack_gqa sm_margin""".split()  # noqa: SIM905
_USE_ATTENTION = 'Use torch.nn.functional.scaled_dot_product_attention (in transformers, attn_implementation="sdpa").'


def install() -> None:
    when_imported("torch.nn.attention.varlen", _replace_varlen)
    when_imported(
        "torch.nested._internal.ops", lambda module: _serve(module, "jagged_scaled_dot_product_attention", _jagged)
    )
    for name in _FLASH_MODULES:
        when_imported(name, _replace_flash)


def _serve(module: ModuleType, name: str, ours: Callable[[Callable[..., object], Arguments], object]) -> None:
    """For tensors of the device, `ours` gets the plain function and the given arguments by name."""

    def choose(plain: Callable[..., object], *args: object, **kwargs: object) -> object:
        if not any(isinstance(each, Tensor) and each.device.type == "mesh" for each in (*args, *kwargs.values())):
            return plain(*args, **kwargs)
        return ours(plain, inspect.signature(plain).bind(*args, **kwargs).arguments)

    wrap(module, name, choose)


def _replace_varlen(module: ModuleType) -> None:
    for name in ("varlen_attn", "varlen_attn_out"):
        if hasattr(module, name):
            _serve(module, name, _varlen)


def _varlen(_: object, given: Arguments) -> object:
    query, key, value = given["query"], given["key"], given["value"]
    if query.shape[-2] != key.shape[-2] and not given.get("enable_gqa"):
        raise ValueError(f"The query has {query.shape[-2]} heads, and the key {key.shape[-2]}. Set enable_gqa=True.")
    used, pages = given.get("seqused_k"), given.get("block_table")
    if pages is not None:
        if used is None:
            raise ValueError("block_table requires seqused_k")
        room = pages.shape[1] * key.shape[1]
        # The entries after a sequence's last page may be anything.
        key, value = (pool[pages.clamp(0, len(pool) - 1).flatten()].flatten(0, 1) for pool in (key, value))
        keys = Sequences(torch.arange(len(pages), device=query.device) * room, used.long(), given["max_k"])
    else:
        keys = _first_rows(Sequences.between(given["cu_seq_k"], given["max_k"]), used)
    queries, window = Sequences.between(given["cu_seq_q"], given["max_q"]), tuple(given.get("window_size", (-1, -1)))
    output, log_sums = attend(query, key, value, queries, keys, window, given.get("scale"))
    output = given["out"].copy_(output) if "out" in given else output
    return (output, log_sums.t()) if getattr(given.get("return_aux"), "lse", False) else output


def _first_rows(sequences: Sequences, used: Tensor | None) -> Sequences:
    return sequences if used is None else Sequences(sequences.starts, used.long(), sequences.longest)


def _jagged(plain: Callable[..., object], given: Arguments) -> object:
    """The operands are [batch, heads, jagged, width]. PyTorch itself serves a batch that is jagged in its heads."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths
    from torch.nested._internal.sdpa import _autocast, _validate_sdpa_input

    cast: Any = _autocast(given["query"], given["key"], given["value"], given.get("attn_mask"))
    _validate_sdpa_input(*cast)
    operands = cast[:3]
    if any(each.dim() != 4 or each._ragged_idx != 2 for each in operands):
        return plain(**given)
    query, key, value = (each.transpose(1, 2) for each in operands)
    queries, keys = (
        _first_rows(Sequences.between(each.offsets(), each._maybe_max_seqlen or len(each.values())), each.lengths())
        for each in (query, key)
    )
    if given.get("is_causal") and query.shape[1] != key.shape[1]:
        raise NotImplementedError("Causal attention on jagged tensors needs queries and keys with the same offsets.")
    window = -1, 0 if given.get("is_causal") else -1
    rows = query.values(), key.values(), value.values()
    output, _ = attend(*rows, queries, keys, window, given.get("scale"), dropout=given.get("dropout_p", 0.0))
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    return nested_view_from_values_offsets_lengths(output, query.offsets(), query.lengths(), **lengths).transpose(1, 2)


def _replace_flash(module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if name in _FLASH_FUNCTIONS:
            _serve(module, name, _flash)
        elif name.startswith("flash_attn_") and callable(value):
            _serve(module, name, lambda plain, given: refuse(f"flash-attn's {plain.__name__}", _USE_ATTENTION))


def _flash(plain: Callable[..., object], given: Arguments) -> Tensor:
    formals = inspect.signature(plain).parameters
    for name, value in given.items():
        if name not in _FLASH_ARGUMENTS and (isinstance(value, Tensor) or value != formals[name].default):
            refuse(f"flash-attn's argument {name}", _USE_ATTENTION)
    if "qkv" in given:
        query, key, value = given["qkv"].unbind(-3)
    else:
        query, (key, value) = given["q"], given["kv"].unbind(-3) if "kv" in given else (given["k"], given["v"])
    left, right = (-1 if side is None else side for side in given.get("window_size", (-1, -1)))
    window = left, 0 if given.get("causal") else right
    scale, softcap, dropout = given.get("softmax_scale"), given.get("softcap") or 0.0, given.get("dropout_p", 0.0)
    if query.dim() == 3:
        queries, keys = (
            Sequences.between(
                given["cu_seqlens" if "cu_seqlens" in given else f"cu_seqlens_{side}"],
                given.get(f"max_seqlen_{side}") or given.get("max_seqlen") or len(key),
            )
            for side in "qk"
        )
        return attend(
            query, key, value, queries, _first_rows(keys, given.get("seqused_k")), window, scale, softcap, dropout
        )[0]

    if not softcap and (window == (-1, -1) or (window == (-1, 0) and query.shape[1] == key.shape[1])):
        heads = (each.transpose(1, 2) for each in (query, key, value))
        options = {"dropout_p": dropout, "is_causal": window == (-1, 0), "scale": scale, "enable_gqa": True}
        return F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).contiguous()
    batch = torch.arange(len(query) + 1, device=query.device)
    queries, keys = (Sequences.between(batch * each.shape[1], each.shape[1]) for each in (query, key))
    rows = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
    return attend(*rows, queries, keys, window, scale, softcap, dropout)[0].unflatten(0, query.shape[:2])  # type: ignore[no-any-return]
