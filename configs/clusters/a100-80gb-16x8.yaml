# 16 nodes of 8 A100 SXM GPUs, with NVLink, and 400 Gbit/s of network for each node.
# The rates are estimates, not measurements: about two thirds of the published peaks, with TF32 for single precision.
version: 1
nodes: 16
devices_per_node: 8
memory: 80GB
device: cuda
per_second:
  peak_flops: 312e12
  ops: 2.5e5
  matmul_flops: 105e12
  half_matmul_flops: 210e12
  convolution_flops: 85e12
  attention_flops: 80e12
  dropout_attention_flops: 65e12
  random_numbers: 3e11
  function_values: 3e12
  cache_bytes: 1.6e12
  memory_bytes: 1.6e12
within_node: {latency_seconds: 10e-6, bytes_per_second: 210e9, overlap: 0.9}
between_nodes: {latency_seconds: 30e-6, bytes_per_second: 5e9, overlap: 0.95}
