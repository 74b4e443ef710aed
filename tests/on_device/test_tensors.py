import copy
import io
import multiprocessing
import threading

import pytest
import torch
from comparing import assert_same_as_eager


def test_the_accelerator_is_one_mesh_device():
    assert torch.accelerator.current_accelerator(check_available=True).type == "mesh"
    assert torch.accelerator.device_count() == 1
    with pytest.raises(RuntimeError, match="no device mesh:1"):
        torch.ones(1, device="mesh:1")


def aliased_writes(t):
    base = t.data(6, 10)
    row, columns, flat = base[2], base.t(), base.view(-1)
    base[:, :3] = 0
    columns[1::2, -1] += 2
    flat[7:31].view(4, 6)[:, 2] = t.data(4)
    base.diagonal().mul_(3)
    base[base > 1] = 1
    row.data.add_(5)
    return base, row, columns, flat


def irregular_views(t):
    base = t(5, 8)
    target = t.data(20)
    target.as_strided((2, 3), (7, 2), 1).fill_(9)
    return base.unfold(1, 3, 2) * 2, base.as_strided((3, 4), (5, 3), 2) + 1, target, base[1:1], base[3, 4] * 1


def reinterpreted(t):
    values = t.data(4, 6, dtype=torch.float32)
    bits = values.view(torch.int32)
    bits[1] &= 0x7FFFFFFF
    pairs = torch.view_as_complex(t.data(5, 2))
    return values, bits + 1, values.view(torch.uint8)[2], pairs.conj() * pairs, pairs.conj().imag, pairs.conj()


def resized(t):
    grown = t.data(2, 3) * 2
    grown.resize_(4, 3)[2:] = 7
    out, values, indices = (torch.empty(0, dtype=d, device=t.device) for d in (grown.dtype, grown.dtype, torch.long))
    torch.add(grown, 1, out=out)
    torch.max(out, 1, out=(values, indices))
    torch.mul(values, 2, out=grown[:, 0])
    return grown, out, values, indices, torch.arange(5, out=indices.new_empty(0))


def many_parts(t):
    return torch.cat([t(1), *(t(4) for _ in range(40))]), torch.cat([t(16 if n else 2) for n in range(30)])


def mixed_types(t):
    halves = t.data(5, 4, dtype=torch.bfloat16).round()
    whole = t.ints(9, 5, 4)
    return (
        halves.sum(0),
        halves * 2,
        whole / 2,
        whole * torch.tensor(0.5),
        t.data(4, dtype=torch.float32).add_(t.data(4)),
    )


def channels_last(t):
    x = t(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    y = torch.nn.functional.group_norm(torch.nn.functional.conv2d(x, t(6, 4, 3, 3)).contiguous(), 2)
    return y.flatten(1), x.relu().permute(0, 2, 3, 1).view(-1, 4)


def without_elements(t):
    empty = t(0, 3)
    return empty @ t(3, 2), empty.sum(0), torch.cat([empty, t(2, 3)]), torch.empty(0, device=t.device) + 1


def data_dependent_shapes(t):
    x = t(5, 4)
    return x[x > 0], x.gt(1).nonzero(), t.ints(4, 9).unique()


def without_rules(t):
    square = t(4, 4)
    return torch.linalg.inv(square), square.roll(1, 0), square.median(1).values, torch.nn.functional.logsigmoid(square)


def bags(t):
    offsets = torch.tensor([0, 2, 2, 5], device=t.device)
    return [torch.nn.functional.embedding_bag(t.ints(6, 7), t(6, 3), offsets, mode=m) for m in ("sum", "mean", "max")]


@pytest.mark.parametrize(
    "function",
    [
        aliased_writes,
        irregular_views,
        reinterpreted,
        resized,
        many_parts,
        mixed_types,
        channels_last,
        without_elements,
        data_dependent_shapes,
        without_rules,
        bags,
    ],
)
def test_same_as_eager(function):
    assert_same_as_eager(function)


def test_an_upload_takes_the_value_of_that_moment_and_a_read_is_a_copy():
    host = torch.ones(4)
    sent = host.to("mesh")
    host.zero_()
    sent.cpu().zero_()
    assert (sent + 1).tolist() == [2] * 4


def test_a_clone_does_not_see_later_writes():
    original = torch.ones(4, device="mesh") * 2
    clone = original.clone()
    torch.accelerator.synchronize()
    original.add_(1)
    assert (original.tolist(), clone.tolist()) == ([3] * 4, [2] * 4)


def test_the_default_type_is_the_scripts():
    torch.set_default_dtype(torch.float64)
    try:
        assert (torch.arange(1, 2, device="mesh") / 3).item() == 1 / 3
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_tensor_prints_its_values():
    assert repr(torch.arange(3.0, device="mesh") / 2) == "tensor([0.0000, 0.5000, 1.0000], device='mesh:0')"


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda value: saved_and_loaded(value, map_location="cpu")]
)
def test_copies_keep_values_strides_and_sharing(duplicate):
    original = torch.arange(12.0, device="mesh").view(3, 4).t() * 2
    whole, column = duplicate([original, original[:, 1]])
    column.add_(1)
    assert whole.stride() == original.stride()
    assert (whole.cpu() - original.cpu()).tolist() == [[0, 1, 0]] * 4


def test_a_shape_error_is_raised_at_once_in_pytorchs_words_and_harms_nothing():
    x = torch.ones(2, 3, device="mesh")
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(2x3 and 2x3\)"):
        x @ x
    with pytest.raises(RuntimeError, match="must match the size"):
        x + x.t()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        x[:1].expand(2, 3).add_(1)
    assert x.sum().item() == 6


def test_threads_may_record_at_the_same_time():
    totals = {}

    def count(step):
        total = torch.zeros(5, device="mesh")
        for _ in range(20):
            total += step
            totals[step] = total.sum().item()

    threads = [threading.Thread(target=count, args=(step,)) for step in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {1: 100, 2: 200, 3: 300}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_loader_works_and_is_told_to_stay_off_the_device():
    data = torch.arange(8.0)
    options = {"batch_size": 4, "num_workers": 1, "multiprocessing_context": multiprocessing.get_context("fork")}
    loader = torch.utils.data.DataLoader(data, pin_memory=True, **options)
    assert sum(batch.to("mesh", non_blocking=True).sum() for batch in loader).item() == 28
    with pytest.raises(RuntimeError, match="forked process"):
        list(torch.utils.data.DataLoader(data, collate_fn=lambda rows: torch.stack(rows).to("mesh"), **options))
