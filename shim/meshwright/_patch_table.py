"""Every name of PyTorch's that Meshwright replaces. It is plain data, and `_patches` refuses any name that it lacks."""

from typing import NamedTuple


class Patch(NamedTuple):
    module: str
    names: str  # Separated by spaces, each with its path inside the module.
    reason: str
    parameters: str = ""  # The first ones, as far as the replacement counts on them.
    optional: bool = False  # Some supported releases lack it.


def _members(owner: str, names: str) -> str:
    return " ".join(f"{owner}.{name}" for name in names.split())


CUDA_AS_ON_THE_DEVICE = Patch(
    "torch.cuda",
    """_is_in_bad_fork current_device current_stream default_stream device_count get_device_properties get_rng_state
    initial_seed is_available is_initialized manual_seed manual_seed_all mem_get_info seed seed_all set_device
    get_rng_state_all set_rng_state set_rng_state_all set_stream synchronize""",
    "they answer as `torch.mesh` does",
)
CUDA_WITHOUT_EFFECT = Patch(
    "torch.cuda",
    """empty_cache init ipc_collect set_per_process_memory_fraction set_sync_debug_mode nvtx.mark nvtx.range_end
    nvtx.range_pop nvtx.range_push nvtx.range_start profiler.start profiler.stop""",
    "they tune or annotate what the workers do not have",
)
CUDA_GRAPHS = Patch(
    "torch.cuda",
    "CUDAGraph.__new__ graph.__init__ graph_pool_handle make_graphed_callables",
    "CUDA graphs are refused by name",
)
CUDA_GAUGES = Patch(
    "torch.cuda",
    """clock_rate list_gpu_processes memory._record_memory_history memory._snapshot memory_snapshot memory_usage
    power_draw temperature utilization""",
    "readings of one GPU are refused by name",
)
CUDA_HANDLES = Patch(
    "torch.cuda",
    "ExternalStream.__new__ MemPool.__init__ caching_allocator_alloc change_current_allocator cudart",
    "raw streams and memory are refused by name",
)
CUDA_ATTENTION_CHECKS = Patch(
    "torch.backends.cuda",
    "can_use_cudnn_attention can_use_efficient_attention can_use_flash_attention is_flash_attention_available",
    "a script must not call those kernels itself",
)
LEGACY_TYPES = Patch(
    "torch.cuda",
    """BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor IntTensor LongTensor
    ShortTensor""",
    "they make tensors on the device",
)
TAKE_A_DEVICE = Patch(
    "torch._C",
    " ".join(
        [
            *(
                f"_VariableFunctions.{name}"
                for name in """
                arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided
                eye full full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand
                rand_like randint randint_like randn randn_like randperm range scalar_tensor sparse_bsc_tensor
                sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor
                tril_indices triu_indices zeros zeros_like""".split()  # noqa: SIM905
            ),
            *(
                f"TensorBase.new{kind}"
                for kind in ("", "_empty", "_empty_strided", "_full", "_ones", "_tensor", "_zeros")
            ),
            "TensorBase.is_pinned TensorBase.pin_memory TensorBase.to Event Generator Stream _fft.fft_fftfreq",
            "_fft.fft_rfftfreq _nn._parse_to get_autocast_dtype set_autocast_dtype",
        ]
    ),
    'these builtins take "cuda" for the device',
)
_PACKED = "it runs as the packed attention op"
_ONE_RANK = "the world has one rank"
_DIVIDES = "the planner divides the work"
DDP_WITHOUT_EFFECT = Patch(
    "torch.nn.parallel",
    _members(
        "DistributedDataParallel",
        """_register_buffer_comm_hook _register_builtin_comm_hook _remove_autograd_hooks _set_static_graph
        _sync_buffers register_comm_hook""",
    ),
    "there is nothing to communicate",
)
_FILES = "a file calls the device the CPU, and loads back onto it"
_AUTOCAST = "CUDA's autocast is the device's"

PATCHES = (
    # The device
    Patch("torch.nn", "Module._call_impl", "each op is recorded with its module", "self"),
    Patch("torch.nn", "Module.__setstate__ Sequential.insert ModuleList.insert", "they add children unseen", "self"),
    Patch("torch.nn", "Module._apply", "`to` hands a parameter's memory over without a copy", "self fn"),
    Patch("torch._tensor_str", "_tensor_str", "printing reads a tensor once", "self indent"),
    Patch("torch", _members("Tensor", "_indices _nnz _values indices values"), "a sparse tensor's gaps are dropped"),
    Patch("torch._C", "_accelerator_getMemoryInfo", "it gives the workers' memory", optional=True),
    Patch("torch", "compile", "the default back end is Meshwright's", "model"),
    Patch("torch.optim", "Optimizer.load_state_dict", "counts of steps stay on the CPU", "self state_dict"),
    Patch("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", "the wait for a batch is timed", "self"),
    Patch("torch.optim.adam", "_fused_adam", "a fused update runs as the default one, which splits", "params grads"),
    Patch("torch.optim.adagrad", "_fused_adagrad", "as for Adam", "params grads"),
    Patch("torch.optim.sgd", "_fused_sgd", "as for Adam", "params grads"),
    Patch("torch.nn.attention.varlen", "varlen_attn", _PACKED, "query key value cu_seq_q cu_seq_k max_q max_k"),
    Patch("torch.nn.attention.varlen", "varlen_attn_out", _PACKED, "out query key value cu_seq_q", optional=True),
    Patch("torch.nested._internal.ops", "jagged_scaled_dot_product_attention", _PACKED, "query key value attn_mask"),
    # Distributed scripts
    *(
        Patch(f"torch.distributed{module}", "init_process_group new_group", _ONE_RANK, optional=True)
        for module in ("", ".distributed_c10d", ".device_mesh")
    ),
    Patch(
        "torch.distributed.distributed_c10d",
        "_new_process_group_helper",
        _ONE_RANK,
        "group_size group_rank global_ranks_in_group backend",
    ),
    Patch(
        "torch.distributed.device_mesh",
        "DeviceMesh.__init__ DeviceMesh._setup_world_group_and_device",
        _ONE_RANK,
        optional=True,
    ),
    Patch("torch.distributed.tensor", "_random.is_rng_supported_mesh _dispatch.is_rng_supported_mesh", _ONE_RANK),
    DDP_WITHOUT_EFFECT,
    Patch(
        "torch.nn.parallel",
        _members(
            "DistributedDataParallel",
            "__init__ __getstate__ __setstate__ _get_ddp_logging_data forward join_hook train",
        ),
        _DIVIDES,
    ),
    *(
        Patch(f"torch.distributed.fsdp{module}", "fully_shard register_fsdp_forward_method share_comm_ctx", _DIVIDES)
        for module in ("", "._fully_shard")
    ),
    Patch(
        "torch.distributed.fsdp",
        _members(
            "FullyShardedDataParallel",
            """__init__ _apply _optim_state_dict_to_load_impl apply check_is_root clip_grad_norm_ forward
            full_optim_state_dict no_sync optim_state_dict optim_state_dict_to_load register_comm_hook
            sharded_optim_state_dict summon_full_params""",
        ),
        _DIVIDES,
    ),
    # Files
    Patch("torch", "save serialization.save", "a file is replaced only once the new one is whole", "obj f"),
    Patch("torch.serialization", "_save", _FILES, "obj zip_file pickle_module"),
    Patch("torch.serialization", "_load", _FILES, "zip_file map_location pickle_module"),
    Patch("torch.serialization", "_legacy_save", _FILES, "obj f pickle_module pickle_protocol"),
    Patch("torch.serialization", "_legacy_load", _FILES, "f map_location pickle_module"),
    Patch("torch.serialization", "_get_restore_location", '`map_location` takes "cuda" for the device', "map_location"),
    Patch("torch._weights_only_unpickler", "Unpickler.load", _FILES, "self"),
    Patch("torch", "UntypedStorage._write_file UntypedStorage._set_from_file", "they would take a storage's address"),
    Patch("torch", "UntypedStorage.from_file", "the workers read a mapped file's tensors themselves"),
    Patch(
        "torch.utils.data.dataloader",
        "_MultiProcessingDataLoaderIter.__init__ _SingleProcessDataLoaderIter.__init__",
        "with `data.on_nodes`, a loader's workers run on the nodes",
        "self loader",
    ),
    Patch("torch.storage", "_to", "`storage.cuda()` moves to the device", "self device"),
    Patch("torch.distributed.checkpoint.filesystem", "_get_available_device_type", "it must find the device's tensors"),
    # The CUDA stand-in
    TAKE_A_DEVICE,
    CUDA_AS_ON_THE_DEVICE,
    CUDA_WITHOUT_EFFECT,
    CUDA_GRAPHS,
    CUDA_GAUGES,
    CUDA_HANDLES,
    CUDA_ATTENTION_CHECKS,
    LEGACY_TYPES,
    Patch(
        "torch.cuda",
        """_exchange_device _maybe_exchange_device device_memory_used get_allocator_backend
        get_per_process_memory_fraction
        get_sync_debug_mode is_current_stream_capturing memory_stats_as_nested_dict
        reset_accumulated_memory_stats reset_peak_memory_stats _get_device_index
        memory._get_device_index Event Stream streams.Event streams.Stream default_generators""",
        "they answer for the device",
    ),
    Patch("torch.cuda", "_lazy_init memory._lazy_init", "any other use of CUDA is refused by name"),
    Patch("torch", "Tensor.cuda Tensor.is_cuda Tensor.type _C._set_default_tensor_type", "CUDA means the device"),
    Patch("torch", "device.type device.__str__", 'a device passes for "cuda"'),
    Patch("torch._C", "is_autocast_enabled set_autocast_enabled", _AUTOCAST),
    Patch("torch", "get_autocast_gpu_dtype set_autocast_gpu_dtype", _AUTOCAST),
    Patch("torch.amp.autocast_mode", "_cast", _AUTOCAST, "value device_type dtype"),
    Patch("torch.amp", "GradScaler.__init__", _AUTOCAST, "self"),
    Patch("torch.accelerator", "_get_device_index memory._get_device_index", 'they take "cuda"', "device optional"),
    Patch("torch.accelerator", "random._get_device_index", 'it takes "cuda"', "device optional", optional=True),
    Patch("torch.accelerator", "device_count", "under --torchrun, a check for enough devices sees the cluster's"),
    Patch("torch.accelerator", "Graph.__new__", "graphs are refused by name", optional=True),
    Patch("torch.autograd.profiler", "profile.__init__", "it profiles the script's process alone", "self"),
    Patch(
        "torch.nn", "DataParallel.__init__", "the planner divides the batch", "self module device_ids output_device dim"
    ),
    Patch("torch.nn", "DataParallel.forward parallel.data_parallel", "the planner divides the batch"),
    Patch("torch", "Tensor.__dlpack__ Tensor.__cuda_array_interface__ to_dlpack", "a mesh tensor has no address"),
    Patch("torch.utils.dlpack", "to_dlpack", "a mesh tensor has no address"),
    Patch("torch.utils.cpp_extension", "_jit_compile", "CUDA extensions are refused by name", "name sources"),
    Patch("torch._inductor.config", "triton_disable_device_detection", "the device cannot run Triton", optional=True),
    Patch("torch._dynamo.symbolic_convert", "InstructionTranslatorBase._load_attr", "as `device.type`", "self attr"),
    Patch("torch._dynamo.variables.tensor", "TensorVariable.method_attr_is_cuda", "as `Tensor.is_cuda`", "self tx"),
)
