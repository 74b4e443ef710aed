"""The kinds of tensor that the device does not have."""

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def dense():
    return torch.eye(4, device="mesh")


def quantized():
    return torch.quantize_per_tensor(torch.eye(4), 0.1, 0, torch.qint8)


def nested(**options):
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], **options)


def indices():
    return torch.tensor([[0, 1]], device="mesh")


WAYS_IN = {
    "sparse": [
        lambda: torch.eye(4).to_sparse().to("mesh"),
        lambda: torch.eye(4).to_sparse().cuda(),
        lambda: torch.eye(4).to_sparse_csr().to("mesh"),
        lambda: torch.eye(4).to_sparse_bsr(2).to("mesh"),
        lambda: dense().to_sparse(),
        lambda: dense().to_sparse(1),
        lambda: dense().to_sparse_csr(),
        lambda: dense().to_sparse_csc(),
        lambda: dense().copy_(torch.eye(4).to_sparse()),
        lambda: torch.eye(4).to_sparse() @ dense(),
        lambda: dense() + torch.eye(4).to_sparse(),
        lambda: torch.zeros(3, layout=torch.sparse_coo, device="mesh"),
        lambda: torch.zeros_like(dense(), layout=torch.sparse_coo),
        lambda: torch.sparse_coo_tensor([[0], [1]], [1.0], (2, 2), device="mesh"),
        lambda: torch.sparse_coo_tensor(indices(), dense()[:2], (4, 4)) @ dense(),
        lambda: torch.sparse_coo_tensor(indices(), dense()[:2], (4, 4)) * dense(),
        lambda: torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="mesh"),
        lambda: dense().requires_grad_().gather(0, indices(), sparse_grad=True).sum().backward(),
    ],
    "quantized": [
        lambda: quantized().to("mesh"),
        lambda: dense().copy_(quantized()),
        lambda: torch.quantize_per_tensor(dense(), 0.1, 0, torch.quint8),
        lambda: torch.quantize_per_tensor_dynamic(dense(), torch.quint8, False),
        lambda: torch.quantize_per_channel(dense(), dense()[0] + 1, dense()[0].long(), 0, torch.qint8),
        lambda: torch.empty(3, dtype=torch.qint8, device="mesh"),
        lambda: dense().to(torch.qint8),
    ],
    "nested": [
        lambda: nested().to("mesh"),
        lambda: nested(device="mesh") * 2,
        lambda: torch.nested.as_nested_tensor([dense(), dense()[:2]]),
    ],
    "mkldnn": [lambda: dense().to_mkldnn()],
}


@pytest.mark.parametrize(("kind", "way_in"), [(kind, way) for kind, ways in WAYS_IN.items() for way in ways])
def test_the_error_names_the_kind_and_an_alternative_and_harms_nothing(kind, way_in):
    weight = dense().requires_grad_()
    loss = weight.square().sum()
    with pytest.raises(NotImplementedError, match=rf"no {kind} tensors.* Use "):
        way_in()
    loss.backward()
    assert weight.grad.sum().item() == 8


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_pytorch_itself_refuses_to_move_a_onednn_tensor():
    with pytest.raises(NotImplementedError, match="mkldnn layout"):
        torch.eye(4).to_mkldnn().to("mesh")
