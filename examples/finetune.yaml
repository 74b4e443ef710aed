# meshwright launch examples/finetune.yaml
script: finetune.py
args: [--model, distilbert/distilgpt2, --steps, 20, --lr, 5e-5]
env:
  TOKENIZERS_PARALLELISM: false
cluster:
  nodes: 2  # or the hosts of running daemons: [a, b:7300]
