# Round figures for CPU workers, so that the tests' plans do not depend on the machine or its load.
version: 1
nodes: 2
devices_per_node: 2
memory: 4GiB
per_second:
  ops: 4e5
  matmul_flops: 7e10
  half_matmul_flops: 1.4e11
  convolution_flops: 7e10
  attention_flops: 4e10
  dropout_attention_flops: 3.5e10
  random_numbers: 3.5e8
  function_values: 3e8
  cache_bytes: 5e10
  memory_bytes: 8e9
within_node: {latency_seconds: 15e-6, bytes_per_second: 2.5e9, overlap: 0.1}
between_nodes: {latency_seconds: 25e-6, bytes_per_second: 1e9, overlap: 0}
