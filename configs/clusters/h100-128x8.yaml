# 128 nodes of 8 H100 SXM GPUs, with NVLink, and 400 Gbit/s of network for each GPU.
# The rates are estimates, not measurements: about two thirds of the published peaks, with TF32 for single precision.
version: 1
nodes: 128
devices_per_node: 8
memory: 80GB
device: cuda
per_second:
  peak_flops: 989e12
  offload_bytes: 40e9
  ops: 2.5e5
  matmul_flops: 330e12
  half_matmul_flops: 660e12
  convolution_flops: 250e12
  attention_flops: 250e12
  dropout_attention_flops: 200e12
  random_numbers: 3e11
  function_values: 3e12
  cache_bytes: 2.5e12
  memory_bytes: 2.5e12
within_node: {latency_seconds: 10e-6, bytes_per_second: 330e9, overlap: 0.9}
between_nodes: {latency_seconds: 30e-6, bytes_per_second: 40e9, overlap: 0.95}
