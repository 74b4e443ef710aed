"""Sequences that lie one after another, against a softmax that is written out for each."""

import itertools
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from comparing import Maker, on_host
from torch.nn.attention import varlen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def offsets_of(lengths, device="cuda"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def one_by_one(query, key, value, query_lengths, key_lengths, window=(-1, -1), softcap=0):
    outputs, log_sums = [], []
    for q, k, v in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
        hidden = ((ahead < -window[0]) & (window[0] >= 0)) | ((ahead > window[1]) & (window[1] >= 0))
        scores = scores.masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", torch._safe_softmax(scores, 2), v))
        log_sums.append(scores.logsumexp(2))
    return torch.cat(outputs), torch.cat(log_sums, 1)


def operands_on(device, queries, keys, dtype=torch.float64):
    make = Maker(device)
    return [make.data(*shape, dtype=dtype).requires_grad_() for shape in ((queries, 4, 8), (keys, 2, 8), (keys, 2, 8))]


def with_gradients(result, operands):
    weights = Maker(result.device, 1).data(*result.shape, dtype=result.dtype)
    return on_host([result, *torch.autograd.grad(result, operands, weights)])


@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [
        ([5, 0, 1, 150], [5, 0, 1, 150], (-1, 0)),
        ([3, 9, 2], [600, 4, 0], (-1, -1)),
        ([3, 9, 2], [600, 4, 0], (-1, 0)),
        ([140, 7], [140, 7], (3, 2)),
    ],
)
def test_varlen_attn_and_its_gradients(queries, keys, window):
    ours, theirs = (operands_on(device, sum(queries), sum(keys)) for device in ("cuda", "cpu"))
    places = offsets_of(queries), offsets_of(keys), max(queries), max(keys)
    result = varlen.varlen_attn(*ours, *places, window_size=window, enable_gqa=True)
    expected = one_by_one(*theirs, queries, keys, window)[0]
    torch.testing.assert_close(with_gradients(result, ours), with_gradients(expected, theirs))


def test_the_log_sum_has_a_gradient_and_a_wrong_longest_length_does_no_harm():
    ours, theirs = (operands_on(device, 90, 90) for device in ("cuda", "cpu"))
    offsets = offsets_of([80, 10])
    got = varlen.varlen_attn(*ours, offsets, offsets, 1, 1, return_aux=varlen.AuxRequest(lse=True), enable_gqa=True)[1]
    expected = one_by_one(*theirs, [80, 10], [80, 10])[1]
    torch.testing.assert_close(with_gradients(got, ours[:2]), with_gradients(expected, theirs[:2]))


def test_a_paged_cache_gives_only_its_used_rows_whatever_the_others_hold():
    query, key, value = (each.detach().bfloat16() for each in operands_on("cpu", 2, 16))
    rows = [8, 9, 10, 11, 0, 12, 13]
    expected = one_by_one(query.double(), key[rows].double(), value[rows].double(), [1, 1], [5, 2])[0]
    value[[row for row in range(16) if row not in rows]] = torch.nan
    pools = (each.view(4, 4, 2, 8).cuda() for each in (key, value))
    cache = {"seqused_k": torch.tensor([5, 2]).cuda(), "block_table": torch.tensor([[2, 0], [3, -1]]).cuda()}
    got = varlen.varlen_attn(query.cuda(), *pools, offsets_of([1, 1]), None, 1, 5, enable_gqa=True, **cache)
    torch.testing.assert_close(got.cpu(), expected.bfloat16())


def test_operands_that_do_not_fit_are_named():
    query, key, value = operands_on("cuda", 4, 4)
    with pytest.raises(ValueError, match="2 sequences of queries, but 1 of keys"):
        varlen.varlen_attn(query, key, value, offsets_of([2, 2]), offsets_of([4]), 2, 4, enable_gqa=True)
    with pytest.raises(ValueError, match="enable_gqa"):
        varlen.varlen_attn(query, key, value, offsets_of([4]), offsets_of([4]), 4, 4)


def test_jagged_tensors():
    lengths = [3, 11, 6]
    ours, theirs = (operands_on(device, 20, 20) for device in ("cuda", "cpu"))
    offsets = offsets_of(lengths).long()
    jagged = [torch.nested.nested_tensor_from_jagged(each, offsets).transpose(1, 2) for each in ours]
    result = F.scaled_dot_product_attention(*jagged, is_causal=True, enable_gqa=True).transpose(1, 2).values()
    expected = one_by_one(*theirs, lengths, lengths, (-1, 0))[0]
    torch.testing.assert_close(with_gradients(result, ours), with_gradients(expected, theirs))


@pytest.fixture
def flash_attn(tmp_path, monkeypatch):
    """It has the real package's signatures. That cannot be installed without CUDA."""
    options = "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None"
    text = f"""
        def flash_attn_func(q, k, v, {options}): q.data_ptr()
        def flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, {options}): qkv.data_ptr()
        def flash_attn_with_kvcache(q, k_cache, v_cache): q.data_ptr()
    """
    (tmp_path / "flash_attn.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("flash_attn")
    del sys.modules["flash_attn"]


def test_flash_attns_functions(flash_attn):
    for rows, softcap in (6, 0), (4, 0), (6, 0.5):
        ours, theirs = (operands_on(device, 2 * rows, 12) for device in ("cuda", "cpu"))
        result = flash_attn.flash_attn_func(
            *(each.unflatten(0, (2, -1)) for each in ours), causal=True, softcap=softcap
        )
        expected = one_by_one(*theirs, [rows] * 2, [6] * 2, (-1, 0), softcap)[0]
        torch.testing.assert_close(with_gradients(result.view(-1, 4, 8), ours), with_gradients(expected, theirs))
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        flash_attn.flash_attn_func(*ours, alibi_slopes=torch.ones(4))
    with pytest.raises(NotImplementedError, match=r"flash_attn_with_kvcache .*scaled_dot_product_attention"):
        flash_attn.flash_attn_with_kvcache(*ours)

    # With equal scores and the identity for values, the result shows each weight, and so must the value's gradient.
    packed = torch.zeros(64, 3, 2, 64, dtype=torch.float64)
    packed[:, 2] = torch.eye(64)[:, None]
    packed = packed.cuda().requires_grad_()
    weights = flash_attn.flash_attn_varlen_qkvpacked_func(packed, offsets_of([64]), 64, dropout_p=0.25)
    weights.sum().backward()
    weights, gradient = on_host([weights, packed.grad])
    assert weights.unique().tolist() == [0, pytest.approx(1 / 48)]
    dropped = (weights == 0).double()
    assert abs(dropped.mean() - 0.25) < 0.025
    for dim in range(3):
        assert abs((dropped * dropped.roll(1, dim)).mean() - 0.25**2) < 0.02
    torch.testing.assert_close(gradient[:, 2, :, 0], weights.sum(0).t())
