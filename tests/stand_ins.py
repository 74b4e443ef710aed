"""A cluster of real daemons whose workers only answer."""

import shutil

from jobs import BUILD
from tapping import install_taps

# Asking for determinism spares the workers the measuring. It prints its bytes and processor time for a step.
STEPPING = """
import sys, time, torch
torch.use_deterministic_algorithms(True)
model = torch.nn.Sequential(torch.nn.Linear(16, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 4)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.zeros(1024, 16)

def step():
    optimizer.zero_grad()
    loss = model(batch.cuda()).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()

for line in sys.stdin:
    start = time.process_time()
    for _ in range(int(line)):
        step()
    torch.cuda.synchronize()
    print("stepped", (time.process_time() - start) / int(line), flush=True)
"""


def install_stand_ins(folder):
    """Gives the options for jobs.launch."""
    options = install_taps(folder)
    shutil.copy(BUILD / "bin" / "stand_in_worker", folder / "meshwright-worker")
    return options
