# 8 nodes of 8 H100 GPUs of 500 W with HBM2e, with NVLink, and 400 Gbit/s of network for each GPU.
# The rates are estimates, not measurements: about two thirds of the published peaks, with TF32 for single precision.
# They are those of an H100 SXM, scaled to 2.4 TB/s of memory, and to four fifths of its clock under the power cap.
version: 1
nodes: 8
devices_per_node: 8
memory: 96GB
device: cuda
per_second:
  peak_flops: 989e12
  offload_bytes: 40e9
  ops: 2.5e5
  matmul_flops: 264e12
  half_matmul_flops: 528e12
  convolution_flops: 200e12
  attention_flops: 200e12
  dropout_attention_flops: 160e12
  random_numbers: 3e11
  function_values: 3e12
  cache_bytes: 1.8e12
  memory_bytes: 1.8e12
within_node: {latency_seconds: 10e-6, bytes_per_second: 330e9, overlap: 0.9}
between_nodes: {latency_seconds: 30e-6, bytes_per_second: 40e9, overlap: 0.95}
