"""Whole scripts that were written for a GPU, and ones that would leave the cluster idle."""

import subprocess
import sys

from jobs import LIMIT_S, launch

GPT = """
import meshwright as mw
mw.mock_cuda(enabled=False)
import torch, torch.nn.functional as F
from torch import nn

assert "Meshwright" not in (torch.cuda.get_device_name() if torch.cuda.is_available() else "")
mw.mock_cuda()
torch.set_num_threads(1)
assert torch.cuda.get_device_properties(0).total_memory == 2 << 30
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True

class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device, self.words, self.places = device, nn.Embedding(32, 16), nn.Embedding(8, 16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 32, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        places = torch.arange(8)
        x = self.words(tokens) + self.places(places.cuda() if tokens.is_cuda else places)
        with torch.autocast(self.device, torch.bfloat16):
            mixed = F.scaled_dot_product_attention(*self.qkv(x).unsqueeze(1).chunk(3, -1), is_causal=True)[:, 0]
            assert mixed.dtype == torch.bfloat16
        return self.head(x + mixed) / torch.full((), 4.0, device=self.device)

def train(device, prepare):
    torch.manual_seed(0)
    model = Model(device).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, fused=True)
    scaler, model = torch.amp.GradScaler(device), prepare(model)
    text, losses = torch.randint(32, (4, 9)).pin_memory(), []
    for _ in range(4):
        tokens = text.to(device, non_blocking=True)
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    return torch.tensor(losses)

eager, compiled = train("cuda", lambda model: model), train("cuda", lambda model: torch.compile(model, fullgraph=True))
expected = train("cpu", lambda model: model)
for losses in (eager, compiled):
    torch.testing.assert_close(losses, expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0)
"""


def test_a_gpt_trainer_with_all_of_cudas_habits_runs_on_the_workers(script):
    outcome = launch("--nodes", 2, "--set", "parallel.data=2", "--set", "memory.limit=1GiB", script(GPT)).succeeded()
    assert outcome.report["host_ops"] == outcome.report["unsplit_ops"] == {}
    assert all(rank["flops"] > 0 for rank in outcome.report["ranks"])
    assert "has not used the device" not in outcome.err


MISTAKES = """
import importlib.util, os, pytest, torch, meshwright as mw
from torch.utils import cpp_extension

real, known_functions = torch.cuda.is_available(), {torch.ones}
with mw.mock_cuda():
    assert torch.cuda.is_available() == real
mw.init()
assert torch.ones in known_functions
from torch.distributed import init_process_group

weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
for _ in range(2):
    weight.sum().backward()
    optimizer.step()

with pytest.raises(RuntimeError, match="world size of 2, but .* the only rank"):
    init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=2)

x = torch.ones(2, device="cuda")
with pytest.raises(NotImplementedError, match="CUDA extension adder .*own ops"):
    cpp_extension.load("adder", ["adder.cu"], build_directory=".")
if importlib.util.find_spec("triton"):
    import triton

    @triton.jit
    def clear(pointer):
        triton.language.store(pointer, 0.0)

    for kernel in (clear, triton.autotune([triton.Config({})], [])(clear)):
        with pytest.raises(NotImplementedError, match="Triton kernel clear .*own ops"):
            kernel[(1,)](x)
    assert not torch.utils._triton.has_triton()

print("refused")
os.environ["LOCAL_RANK"]
"""


def test_a_script_that_imported_torch_first_is_told_what_keeps_it_off_the_cluster(script, tmp_path):
    done = subprocess.run(
        [sys.executable, script(MISTAKES)], cwd=tmp_path, capture_output=True, text=True, timeout=LIMIT_S
    )
    assert (done.returncode, done.stdout) == (1, "refused\n"), done.stderr
    assert done.stderr.count('Add `model.to("mesh")`') == 1
    assert "--torchrun" in done.stderr.partition("KeyError: 'LOCAL_RANK'")[2]
