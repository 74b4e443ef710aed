import copy
import gc
import io
import pickle
import re
import time

import meshwright as mw
import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

MESH = torch.device("mesh:0")


def as_mesh(tensor):
    assert str(tensor.device) == "mesh:0"
    return tensor.cpu()


@pytest.mark.parametrize("cuda", ["cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), 0], ids=repr)
def test_every_spelling_of_the_device_reaches_the_mesh(cuda):
    host = torch.ones(3)
    made = [
        host.to(cuda),
        host.to(device=cuda, dtype=torch.float32, non_blocking=True),
        host.cuda(cuda),
        host.new_ones(3, device=cuda),
        host.new_tensor([1, 1, 1], device=cuda),
        torch.ones(3, device=cuda),
        torch.ones_like(host, device=cuda),
        torch.tensor([1.0, 1, 1], device=cuda),
        torch.as_tensor(host.numpy(), device=cuda),
        torch.linspace(1, 1, 3, device=cuda),
        nn.LayerNorm(3, device=cuda).weight,
        nn.LayerNorm(3).to(cuda).weight,
        nn.LayerNorm(3).cuda(cuda).weight,
    ]
    assert as_mesh(torch.stack(made)).eq(1).all()
    assert made[0].to(cuda) is made[0].cuda() is made[0]
    assert str(torch.Generator(cuda).device) == "mesh:0"


def test_a_tensor_passes_a_scripts_checks_for_cuda():
    x, device = torch.ones(2).cuda(), torch.device("cuda:0")
    assert x.is_cuda and not x.cpu().is_cuda
    assert x.device == device and device == x.device and {device: 1}[x.device] == 1
    assert x.device != torch.device("cuda:1") and x.device != torch.device("cpu") and x.device != "cuda:0"
    assert device.type == "cuda" and nn.utils.rnn.pack_sequence([x]).is_cuda
    assert eval("x.is_cuda", {"x": x, "__name__": "transformers.activations"}) is False


def choices_by_name(x):
    kind = x.device.type
    return (
        kind == "cuda",
        kind != "cuda",
        kind in ("cuda", "xpu"),
        kind in {"cuda", "mps"},
        kind == "mesh",
        kind == "cpu",
    )


def test_a_devices_type_and_name_pass_for_cuda_and_for_mesh():
    x = torch.ones(2).cuda()
    assert choices_by_name(x) == (True, False, True, True, True, False)
    assert torch.compile(lambda x: (x + 1, choices_by_name(x)), fullgraph=True)(x)[1] == choices_by_name(x)
    assert str(x.device) == "cuda:0" and "cuda" in str(x.device) and str(x.device).startswith("cuda")
    assert f"{x.device} {x.device.type}" == "mesh:0 mesh"
    assert torch.ones(1, device=x.device.type).device == x.device
    file = io.BytesIO()
    torch.save(x.device.type, file)
    file.seek(0)
    assert (type(loaded := torch.load(file)), loaded) == (str, "mesh")
    assert yaml.safe_load(yaml.safe_dump([x.device.type])) == ["mesh"]


def test_distributed_checkpoints_save_and_load(tmp_path):
    import torch.distributed.checkpoint as dcp

    want, back = torch.arange(12.0).view(3, 4), {"weight": torch.zeros(3, 4).cuda()}
    dcp.save({"weight": want.cuda() + 0}, checkpoint_id=tmp_path)
    dcp.load(back, checkpoint_id=tmp_path)
    assert back["weight"].cpu().equal(want)


@pytest.mark.parametrize("key_heads", [4, 2])
def test_the_flop_counter_counts_attention_in_both_passes(key_heads):
    from torch.utils.flop_counter import FlopCounterMode

    query, key = (torch.ones(3, heads, 16, 8, device="cuda", requires_grad=True) for heads in (4, key_heads))
    with FlopCounterMode(display=False) as counter:
        nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True).sum().backward()
    assert counter.get_total_flops() == (2 + 5) * 2 * 3 * 4 * 16 * 16 * 8


def test_moving_a_module_keeps_tied_weights_tied():
    for move in (nn.Module.cuda, lambda module: module.to("cuda")):
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        (weight,) = move(model).parameters()
        assert weight.device == MESH


def test_cuda_can_be_the_default_device():
    with torch.device("cuda"):
        assert torch.zeros(2).device == nn.Linear(2, 2).weight.device == MESH
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    try:
        assert as_mesh(torch.zeros(2)).dtype == torch.float64
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.zeros(2).type() == "torch.FloatTensor"


def test_the_legacy_types_make_convert_and_recognise_tensors():
    assert as_mesh(torch.cuda.LongTensor([[1, 2]])).tolist() == [[1, 2]]
    assert as_mesh(torch.cuda.FloatTensor(2, 3).fill_(1)).sum() == 6
    assert as_mesh(torch.cuda.FloatTensor(torch.ones(2).double().numpy())).dtype == torch.float32
    for kind in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
        half = torch.ones(2).type(kind)
        assert isinstance(half, torch.cuda.HalfTensor) and not isinstance(half, torch.cuda.FloatTensor)
    assert torch.ones(2).type(half.type()).device == half.type(torch.int32).device == MESH
    assert torch.ones(2).untyped_storage().cuda().device == MESH


def test_there_is_no_second_device():
    for use in (
        lambda: torch.ones(1).cuda(1),
        lambda: torch.ones(1, device="cuda:1"),
        lambda: torch.cuda.set_device(1),
        lambda: torch.cuda.get_device_name("cuda:1"),
        lambda: torch.cuda.device(1).__enter__(),
    ):
        with pytest.raises(RuntimeError, match="The whole cluster is the one device"):
            use()


def test_the_switch_gives_the_real_cuda_back():
    from torch.cuda import is_available

    with mw.mock_cuda(enabled=False):
        real = torch.cuda._is_compiled() and torch._C._cuda_getDeviceCount() > 0
        assert is_available() == real
        assert not torch.ones(1, device="mesh").is_cuda and torch.device("cuda:0") != MESH
        assert torch.cuda.Event is not torch.mesh.Event
        if not real:
            with pytest.raises((RuntimeError, AssertionError), match=r"NVIDIA|CUDA"):
                torch.ones(1).cuda()
        with mw.mock_cuda():
            assert torch.ones(1).cuda().device == MESH
        assert is_available() == real
    assert is_available()
    with pytest.raises(TypeError, match="enabled=True"):
        mw.mock_cuda("off")


def test_the_queries_describe_the_workers():
    assert torch.cuda.device_count() == 1 and torch.cuda.current_device() == 0 and torch.cuda.is_bf16_supported()
    properties = torch.cuda.get_device_properties(MESH)
    count = properties.multi_processor_count
    if "CPU" in torch.cuda.get_device_name():
        assert torch.cuda.get_device_name() == f"Meshwright ({count} CPU worker{'s' * (count > 1)})"
        assert torch.cuda.get_device_capability("cuda") == (8, 0)
    else:
        assert re.fullmatch(r"Meshwright \(\d+ x .+\)", torch.cuda.get_device_name())
        assert torch.cuda.get_device_capability("cuda") == (properties.major, properties.minor)
    dtypes = torch.accelerator.get_device_capability()["supported_dtypes"]
    assert torch.bfloat16 in dtypes and torch.qint8 not in dtypes
    assert torch.cuda.mem_get_info() == torch.accelerator.get_memory_info("cuda")
    assert 0 < torch.cuda.mem_get_info()[0] <= torch.cuda.mem_get_info()[1] == properties.total_memory


def test_the_memory_statistics_count_the_scripts_tensors():
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = torch.empty(1000, device="cuda")
    assert torch.cuda.memory_allocated(x.device) == torch.accelerator.memory_allocated() == before + 4000
    del x
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() == torch.cuda.max_memory_reserved() == before + 4000
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_seeds_and_saved_states_repeat_the_draws():
    def draw(**options):
        return torch.rand(4, device="cuda", **options).tolist()

    torch.cuda.manual_seed_all(5)
    state, first = torch.cuda.random.get_rng_state_all(), draw()
    assert torch.cuda.initial_seed() == 5 and draw() != first
    torch.cuda.set_rng_state_all(state)
    with torch.random.fork_rng(device_type="cuda"):
        assert draw() == first
    assert draw() == first
    generator = torch.Generator(device="cuda").manual_seed(5)
    assert type(generator) is torch.Generator
    assert draw(generator=pickle.loads(pickle.dumps(generator))) == first


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_dropout(reentrant):
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_streams_order_nothing_and_events_take_the_time():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side = torch.cuda.Stream()
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(0), torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        x = torch.ones(2).pin_memory().cuda(non_blocking=True) * 2
        x.record_stream(side)
        side.wait_event(side.record_event())
    time.sleep(0.01)
    end.record(side)
    end.synchronize()
    assert end.query() and start.elapsed_time(end) >= 10 and x.tolist() == [2, 2]
    assert isinstance(torch.cuda.default_stream(), torch.cuda.Stream)
    with pytest.raises((ValueError, RuntimeError), match="enable_timing"):
        start.elapsed_time(side.record_event())


def test_memory_can_be_pinned_also_by_a_loader_that_forks():
    assert torch.empty(2, pin_memory=True).is_pinned() and not torch.empty(2).is_pinned()
    batches = list(DataLoader(torch.arange(6), batch_size=3, num_workers=1, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches)
    assert torch.cat(batches).tolist() == list(range(6))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_cudas_autocast_is_the_devices():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append((x.dtype, torch.is_autocast_enabled("cuda")))
            return x * 2

    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("mesh")
        assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.get_autocast_gpu_dtype() == torch.bfloat16
        with torch.cuda.amp.autocast(enabled=False):
            assert (x @ x).dtype == torch.float32
        Double.apply(x @ x)
    with torch.cuda.amp.autocast():
        assert (x @ x).dtype == torch.float16
    assert seen == [(torch.float32, False)] and not torch.is_autocast_enabled()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, dict(amsgrad=True)),
        (torch.optim.Adam, dict(weight_decay=0.1, lr=torch.tensor(0.125))),
        (torch.optim.SGD, dict(momentum=0.5)),
        (torch.optim.Adagrad, dict(lr_decay=0.1)),
    ],
)
def test_a_fused_optimizer_unscales_skips_and_resumes(kind, settings):
    torch.manual_seed(0)
    original, x = nn.Linear(4, 4), torch.randn(6, 4)
    outcomes = []
    for device in ("cuda", "cpu"):
        model = copy.deepcopy(original).to(device)
        optimizer = kind(model.parameters(), fused=True, **{"lr": 0.125, **settings})
        scaler = torch.amp.GradScaler(device, init_scale=4.0)
        for factor in (1, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(model(x.to(device) * factor).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.load_state_dict(optimizer.state_dict())
        outcomes.append((scaler.get_scale(), model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*outcomes, check_device=False)


def test_data_parallel_moves_the_module_and_its_inputs_and_nothing_else():
    inner, x = nn.Bilinear(3, 3, 2), torch.randn(5, 3)
    expected = inner(x, x).detach()
    model = nn.DataParallel(inner, device_ids=[0, 1])
    assert model.module is inner and list(model.state_dict()) == ["module.weight", "module.bias"]
    torch.testing.assert_close(as_mesh(model(x, input2=x)), expected)
    torch.testing.assert_close(as_mesh(nn.parallel.data_parallel(inner, (x, x), range(2))), expected)


def test_the_profiler_leaves_cuda_out():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(2, device="cuda").sin()
    assert "aten::sin" in {event.key for event in profile.key_averages()}
    assert profile.profiler.use_device is None


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x: torch.cuda.CUDAGraph(), r"torch.cuda.CUDAGraph .* torch.compile"),
        (lambda x: torch.cuda.make_graphed_callables(abs, (x,)), r"make_graphed_callables .* torch.compile"),
        (lambda x: torch.cuda.utilization(), r"torch.cuda.utilization .* --report"),
        (lambda x: torch.cuda.current_blas_handle(), r"torch.cuda.current_blas_handle .*mock_cuda"),
        (lambda x: torch.cuda.current_stream().cuda_stream, r"cuda_stream .* own ops"),
        (lambda x: torch.utils.dlpack.to_dlpack(x), r"DLPack .* tensor.cpu\(\)"),
        (lambda x: x.__dlpack__(), r"DLPack .* tensor.cpu\(\)"),
        (lambda x: x.__cuda_array_interface__, r"__cuda_array_interface__ .* tensor.cpu\(\)"),
    ],
)
def test_what_needs_a_real_gpu_is_refused_with_its_name_and_an_alternative(use, words):
    x = torch.ones(2, device="cuda")
    with pytest.raises(NotImplementedError, match=words):
        use(x)
    assert not hasattr(x, "__cuda_array_interface__")
