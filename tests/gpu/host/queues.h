#pragma once

#include <driver_types.h>

#include <functional>
#include <future>

// The host GPU's streams. They share CUDA_DEVICE_MAX_CONNECTIONS hardware queues. Each of those is a thread that
// dawdles at random, and finishes one piece of work before it begins the next, whatever their streams.
namespace meshwright::host_gpu {

using Ticket = std::shared_future<void>;

cudaStream_t open_stream();
// The work may touch the GPU's memory.
Ticket enqueue(cudaStream_t stream, std::function<void()> work);
// A thread that waits in CUDA's driver keeps using the processor.
void spin_until(const Ticket& ticket);
void finish(cudaStream_t stream);
// A kernel's first load does this, and so does freeing memory.
void finish_all();

// CUDA_LAUNCH_BLOCKING
bool launches_block();

}  // namespace meshwright::host_gpu
