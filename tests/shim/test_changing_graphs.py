"""Scripts whose graphs change from step to step, and ops whose shapes or kernels the script's process lacks."""

import pytest
from jobs import GROWING_CACHE, descendants, launch
from watching import watched

LENGTHS = """
import sys, torch, torch.nn.functional as F
from torch import nn

def train(device):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), nn.TransformerEncoder(block, 2), nn.Linear(16, 20)).double().to(device)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    for step in range(60):
        tokens = torch.randint(20, (8 - step % 3, 6 + step * 7 % 60)).to(device)
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [weight.detach().cpu() for weight in model.parameters()]

torch.testing.assert_close(train("mesh"), train("cpu"), rtol=0, atol=1e-10)
"""


@pytest.mark.parametrize("pins", ["parallel.data=2", "parallel.pipeline=2 parallel.micro_batches=2"])
def test_changing_rows_and_lengths_share_a_few_plans(script, pins):
    settings = [word for pin in pins.split() for word in ("--set", pin)]
    report = launch("--nodes", 2, *settings, script(LENGTHS)).succeeded().report
    assert len(report["plans"]) <= 8
    assert (report["searches"], report["moves"]) == (2, 0)
    work = [rank["flops"] for rank in report["ranks"]]
    assert min(work) > 0.4 * sum(work)


TAKING_TURNS = """
import torch
def total(device, order, rows):
    return torch.arange(rows * 4.0).view(rows, 4).to(device).sin().norm(order).item()
for rows in range(3, 11):
    for order in 1.5, 2.5, 3.5:
        assert abs(total("cuda", order, rows) - total("cpu", order, rows)) < 1e-4
"""


@pytest.mark.parametrize(("cached_ops", "plans"), [(1000, 3 * 3), (0, 3 * 8)])
def test_evicted_plans_are_made_again(script, cached_ops, plans):
    report = launch("--nodes", 2, "--set", f"plans.cached_ops={cached_ops}", script(TAKING_TURNS)).succeeded().report
    assert len(report["plans"]) == plans


DECODING = """
import sys, torch, transformers as hf
torch.manual_seed(0)
sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=2)
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, pad_token_id=0, initializer_range=0.3, **sizes)).double()
prompt, mask = torch.randint(3, 64, (2, 8)), torch.arange(8) >= torch.tensor([[0], [3]])
options = dict(max_new_tokens=512, min_new_tokens=512, do_sample=False, cache_implementation=sys.argv[1])
expected = model.generate(prompt, attention_mask=mask, **options)
assert model.cuda().generate(prompt.cuda(), attention_mask=mask.cuda(), **options).cpu().equal(expected)
"""


@pytest.mark.parametrize(("cache", "pin"), [("dynamic", "tensor"), ("static", "data")])
def test_decoding_gives_the_cpus_tokens_with_a_few_plans(script, cache, pin):
    report = launch("--nodes", 2, "--set", f"parallel.{pin}=2", script(DECODING), cache).succeeded().report
    assert len([plan for plan in report["plans"] if plan["ops"] > 100]) <= 8
    assert len(report["plans"]) < 40


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cache_grows_in_place_and_gives_way_to_what_needs_its_room(script, ranks):
    words = "--devices-per-node", ranks, "--set", f"parallel.tensor={ranks}", "--set", f"memory.limit={32 // ranks}MiB"
    report = launch(*words, script(GROWING_CACHE)).succeeded().report
    often = max(report["plans"], key=lambda plan: plan["runs"])
    assert often["runs"] > 20
    assert often["arena_bytes"] < 1 << 20


TINY_GROWTH = """
import torch
def grow(device):
    rows, seen = torch.zeros(2, 2, dtype=torch.uint8).to(device), []
    for step in range(12):
        rows = torch.cat([rows, rows[:, -1:] + torch.tensor([[1], [2]], dtype=torch.uint8).to(device)], 1)
        seen.append(rows.tolist())
    return seen
assert grow("mesh") == grow("cpu")
"""


def test_a_tiny_tensor_may_be_read_while_it_grows(script):
    report = launch("--set=recovery.max_restarts=0", script(TINY_GROWTH)).succeeded().report
    assert len(report["plans"]) <= 4


LARGE_CACHE = """
import torch, transformers as hf
torch.manual_seed(0)
sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=4, head_dim=256, num_hidden_layers=8)
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, initializer_range=0.1, **sizes))
prompt, options = torch.randint(3, 64, (2, 100)), dict(max_new_tokens=40, min_new_tokens=40, do_sample=False)
expected = model.generate(prompt, **options)
assert model.cuda().generate(prompt.cuda(), **options).cpu().equal(expected)
"""


def test_a_cache_that_takes_half_the_memory_is_neither_copied_nor_computed_for_each_token(script):
    free, limited = (
        launch("--set", f"memory.limit={limit}MiB", script(LARGE_CACHE)).succeeded().report for limit in (1024, 36)
    )
    assert limited["ranks"][0]["flops"] < 2 * free["ranks"][0]["flops"]
    for report in free, limited:
        often = max(report["plans"], key=lambda plan: plan["runs"])
        assert often["runs"] > 20
        assert often["arena_bytes"] < 2 << 20  # The cache ends with 17 MiB.


SAMPLING = """
import torch
from torch import nn
@torch.no_grad()
def sample(device):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), nn.TransformerEncoder(block, 4), nn.Linear(16, 20)).double().to(device)
    tokens = torch.randint(20, (2, 3)).to(device)
    for _ in range(100):
        tokens = torch.cat([tokens, model(tokens[:, -32:]).sum(1).sin().argmax(1, keepdim=True)], 1)
    return tokens.tolist()
assert sample("cuda") == sample("cpu")
"""


def test_a_sampler_that_never_reads_is_cut_where_it_repeats(script):
    plans = launch("--nodes", 2, script(SAMPLING)).succeeded().report["plans"]
    assert len(plans) <= 10
    assert max(plan["ops"] for plan in plans) <= 3 * min(plan["ops"] for plan in plans)


CUT_MIX = """
import random, torch
def train(device):
    torch.manual_seed(0), random.seed(0)
    model = torch.nn.Conv2d(3, 4, 3).double().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(60):
        x = torch.randn(4, 3, 32, 32).double().to(device)
        top, left, height, width = (random.randint(2, 15) for _ in range(4))
        box = ..., slice(top, top + height), slice(left, left + width)
        x[box] = x.flip(0)[box]
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()
    return model.weight.detach().cpu()
torch.testing.assert_close(train("cuda"), train("cpu"), rtol=0, atol=1e-12)
"""

GRAPH_BATCHES = """
import random, torch
def train(device):
    torch.manual_seed(0), random.seed(0)
    model, places = torch.nn.Linear(8, 8).double().to(device), torch.randn(256, 8).double().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(60):
        nodes, edges = random.randint(20, 90), random.randint(100, 400)
        x = torch.randn(nodes, 8).double().to(device) + places[:nodes]
        ends = torch.randint(nodes, (2, edges)).to(device)
        optimizer.zero_grad()
        torch.zeros_like(x).index_add(0, ends[0], model(x)[ends[1]]).sin().mean().backward()
        optimizer.step()
    return model.weight.detach().cpu()
torch.testing.assert_close(train("cuda"), train("cpu"), rtol=0, atol=1e-12)
"""


@pytest.mark.parametrize("text", [CUT_MIX, GRAPH_BATCHES], ids=["cut_mix", "graphs"])
def test_moving_boxes_and_graphs_of_any_size_share_a_few_plans(script, text):
    report = launch("--nodes", 2, "--set", "parallel.data=2", script(text)).succeeded().report
    assert len(report["plans"]) <= 8


LIMITED = """
import torch
weight = torch.nn.Parameter(torch.ones(64, 256, device="cuda"))
def total(rows):
    return (torch.ones(rows, 64, device="cuda") @ weight).cumsum(0).tanh().sum().item()
assert all(total(rows) == 256 * rows for rows in (1000, 1100, 1250, 900, 2, 1, 0, 4000))
try:
    total(10**6)
except torch.OutOfMemoryError:
    print("refused")
cube = torch.arange(4.0**5).view(4, 4, 4, 4, 4)
assert all(cube.cuda()[dim].cumsum(dim).cpu().equal(cube[dim].cumsum(dim)) for dim in (1, 2, 3, 0))
assert all(total(rows) == 256 * rows for rows in [1300, *[700] * 30])
"""


def test_a_size_beyond_the_bound_gets_a_new_plan_or_an_error_and_a_frequent_one_its_own(script):
    outcome = launch("--set", "memory.limit=16MiB", script(LIMITED)).succeeded()
    assert outcome.out == "refused\n"
    assert outcome.report["ranks"][0]["peak_bytes"] <= 16 << 20
    assert outcome.report["plans"][-1]["runs"] == 15


GROWING = """
import sys, torch
def grow(device):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(6, 6).double().to(device), torch.ones(4, 1, 6).double().to(device)
    for step in range(40):
        rows = torch.cat([rows, layer(rows).mean(1, keepdim=True).sin().detach()], 1)
        rows.sum().item()
        if step == 20 and device == "cuda":
            print("half", flush=True)
            sys.stdin.read()
    return rows.cpu()
torch.testing.assert_close(grow("cuda"), grow("cpu"))
"""


@pytest.mark.parametrize("loses_node", [False, True])
def test_runs_of_changing_sizes_are_replayed_after_a_failure(daemon, script, loses_node):
    daemons = [daemon() for _ in range(2)]
    with watched(
        "--nodes", ",".join(each.address for each in daemons), "--set", "parallel.data=2", script(GROWING)
    ) as job:
        job.await_text(job.out, "half")
        (daemons[0] if loses_node else descendants(daemons[0], "meshwright-worker")[0]).kill()
        job.await_text(job.err, "recovered in")
        assert len(job.finish().succeeded().report["plans"]) < 20


WINDOWS = """
import torch, torch.nn.functional as F

def train(device):
    torch.manual_seed(0)
    model = torch.nn.Embedding(9, 9).double().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    by_time, by_row = torch.randint(9, (200, 4)).to(device), torch.randint(9, (4, 200)).to(device)
    for start in range(0, 190, 5):
        scores = model(by_time[start : start + 5]) * model(by_row[:, start : start + 5]).transpose(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(scores.flatten(0, 1), by_time[start + 1 : start + 6].view(-1)).backward()
        optimizer.step()
    return model.weight.detach().cpu()

torch.testing.assert_close(train("mesh"), train("cpu"), rtol=0, atol=1e-12)
"""


def test_a_moving_slice_of_a_data_set_needs_no_new_plan(script):
    report = launch("--nodes", 2, "--set", "parallel.data=2", script(WINDOWS)).succeeded().report
    assert max(plan["runs"] for plan in report["plans"]) >= 35


FOREIGN = """
import torch, torchvision.ops as ops

@torch.library.custom_op("mine::halve", mutates_args=(), device_types="cpu")
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2

def detect(device):
    torch.manual_seed(0)
    corners = torch.rand(30, 2).double().to(device) * 8
    boxes = torch.cat([corners, corners + 4], 1)
    features = torch.rand(1, 3, 12, 12).double().to(device).requires_grad_()
    kept = boxes[ops.nms(boxes, halve(corners[:, 0]), 0.3)]
    pooled = ops.roi_align(features, [kept[kept[:, 0].unique().argsort()[1:]]], 2)
    pooled[pooled > 0.5].sum().backward()
    return pooled.detach().cpu(), features.grad.cpu()

torch.testing.assert_close(detect("mesh"), detect("cpu"))
"""


def test_another_library_s_ops_run_on_workers_that_have_it_and_otherwise_in_the_script(script):
    without = launch("--nodes", 2, script(FOREIGN)).succeeded()
    compiled = {f"torchvision::{name}": 1 for name in ("nms", "roi_align", "_roi_align_backward")}
    assert without.report["host_ops"] == {"mine::halve": 1} | compiled
    assert without.err.count("torchvision::nms runs in the script's process") == 1
    loaded = launch("--nodes", 2, "--set", "cluster.op_libraries=[torchvision]", script(FOREIGN)).succeeded()
    assert loaded.report["host_ops"] == {"mine::halve": 1}


def test_an_op_library_that_cannot_be_used_is_named(script):
    missing = launch("--set", "cluster.op_libraries=[nowhere]", script(""))
    assert missing.code == 1 and "the op library 'nowhere' is neither a file nor a package" in missing.err
    remote = launch("--nodes", "127.0.0.1:1", "--set", "cluster.op_libraries=[torchvision]", script(""))
    assert remote.code == 2 and "Give running ones --op-library" in remote.err


SAMPLING_AND_TRAINING = """
import sys, torch
from transformers import LlamaConfig, LlamaForCausalLM, TextIteratorStreamer

class Numbers:
    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)

def run(device):
    torch.manual_seed(0)
    sizes = dict(hidden_size=128, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
    model = LlamaForCausalLM(LlamaConfig(**sizes)).double().to(device)
    optimizer, seen = torch.optim.SGD(model.parameters(), 1e-3), []
    prompt = torch.randint(3, 50, (2, 5)).to(device)
    options = dict(attention_mask=torch.ones_like(prompt), max_new_tokens=6, do_sample=False, pad_token_id=0)
    for _ in range(int(sys.argv[1])):
        tokens = model.generate(prompt, min_new_tokens=6, **options)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    for place in 5, 7, 10:
        options["eos_token_id"] = model.generate(prompt, **options | {"eos_token_id": None})[:, place].tolist()
        whole = model.generate(prompt, return_dict_in_generate=True, **options)
        seen += [model.generate(prompt, **options).tolist(), whole.past_key_values.get_seq_length()]
    options |= {"attention_mask": options["attention_mask"][:1], "streamer": TextIteratorStreamer(Numbers())}
    model.generate(prompt[:1], **options)
    return seen, "".join(options["streamer"])

assert run("cuda") == run("cpu")
"""


def test_decoding_stops_where_the_cpus_does_and_leaves_the_weights_where_training_has_them(script):
    options = "--nodes", 2, "--set", "parallel.data=2", "--set", "parallel.zero=1", script(SAMPLING_AND_TRAINING)
    few, many = (launch(*options, rounds).succeeded().report for rounds in (4, 8))
    assert many["searches"] == few["searches"]
    assert [rank["weight_bytes"] for rank in many["ranks"]] == [rank["weight_bytes"] for rank in few["ranks"]]
    weight_bytes = few["ranks"][0]["weight_bytes"]
    # A step reduces the gradients and gathers the updated weights. Decoding adds only its activations.
    assert many["ranks"][0]["sent_bytes"] - few["ranks"][0]["sent_bytes"] < 4 * 1.1 * weight_bytes
