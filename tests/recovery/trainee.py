"""trainee.py RESULT [STEPS]: trains for so many steps, or else until its standard input closes.

Every batch leaves its mark on the weights, and on a tally that rounding cannot change. With TABLE_ROWS, the
model has a sparse table of so many rows.
"""

import itertools
import os
import select
import sys

import torch

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
blocks = [torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.Tanh(), torch.nn.Dropout(0.1)) for _ in range(4)]
model = torch.nn.Sequential(*blocks, torch.nn.Linear(96, 5)).to("mesh")
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-3)
rows = int(os.environ.get("TABLE_ROWS", 0))
if rows:
    torch.sparse.check_sparse_tensor_invariants.disable()
    table = torch.nn.Embedding(rows, 96, sparse=True, device="mesh")
    sparse_optimizer = torch.optim.Adagrad(table.parameters(), 0.1, initial_accumulator_value=0.1)
tally = torch.zeros((), dtype=torch.long, device="mesh")
losses = []
for step in itertools.count(1):
    inputs, targets = torch.randn(48, 96).to("mesh"), torch.randint(5, (48,)).to("mesh")
    tally += (targets * step).sum()
    optimizer.zero_grad()
    if rows:
        sparse_optimizer.zero_grad()
        inputs = inputs + table(torch.randint(rows, (48, 16)).to("mesh")).mean(1)
    loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    if rows:
        sparse_optimizer.step()
    # In between, the script runs ahead of the workers.
    if step % 4 == 0:
        losses.append(loss.item())
        print("step", step, flush=True)
    if step % 8 == 0:
        losses.append(len(targets.nonzero()))
    if step == int(sys.argv[2]) if sys.argv[2:] else select.select([sys.stdin], [], [], 0.03)[0]:
        break
weights = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
if rows:
    weights = torch.cat([weights, table.weight.detach().cpu().flatten()])
torch.save({"steps": step, "tally": tally.item(), "losses": torch.tensor(losses), "weights": weights}, sys.argv[1])
