"""bulk_trainee.py RESULT [STEPS]: as trainee.py, but nearly always in a load, a save or a wait for a loader on a node.

Every few steps it saves in the background, trains on, and goes back to that checkpoint.
"""

import itertools
import select
import sys
from pathlib import Path

import meshwright as mw
import torch


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 48 * 25

    def __getitem__(self, index):
        return torch.randn(192), index


torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
blocks = [torch.nn.Sequential(torch.nn.Linear(192, 192), torch.nn.Tanh()) for _ in range(4)]
model = torch.nn.Sequential(*blocks, torch.nn.Linear(192, 5)).to("mesh")
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-3)
state, folder = {"model": model, "optimizer": optimizer}, Path(sys.argv[1]).with_suffix(".saved")
loader = torch.utils.data.DataLoader(Rows(), 48, shuffle=True, num_workers=2)
tally = torch.zeros((), dtype=torch.long, device="mesh")
losses = []
for step, (inputs, indices) in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
    inputs, indices = inputs.to("mesh"), indices.to("mesh")
    tally += (indices * step).sum() + (inputs > 0).sum() * step
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs), indices % 5)
    loss.backward()
    optimizer.step()
    if step % 4 == 2:
        saving = mw.save(state, folder, wait=False)
    if step % 4 == 0:
        saving.wait()
        mw.load(state, folder)
        losses.append(loss.item())
        print("step", step, flush=True)
    if step == int(sys.argv[2]) if sys.argv[2:] else select.select([sys.stdin], [], [], 0)[0]:
        break
weights = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
torch.save({"steps": step, "tally": tally.item(), "losses": torch.tensor(losses), "weights": weights}, sys.argv[1])
