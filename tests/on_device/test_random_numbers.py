import pytest
import torch
import torch.nn.functional as F


def test_draws_have_the_right_distributions():
    torch.manual_seed(0)
    uniform, normal = torch.empty(100_000, device="mesh").uniform_(2, 4), torch.randn(100_000, device="mesh")
    assert uniform.min() >= 2 and uniform.max() < 4
    assert uniform.mean().item() == pytest.approx(3, abs=0.01)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert (normal[::2] * normal[1::2]).mean().item() == pytest.approx(0, abs=0.02)
    assert torch.rand(100_000, device="mesh", dtype=torch.bfloat16).max() < 1
    assert torch.full((100_000,), 0.3, device="mesh").bernoulli().mean().item() == pytest.approx(0.3, abs=0.01)
    assert sorted(torch.randperm(50, device="mesh").tolist()) == list(range(50))


@pytest.mark.parametrize("draw", [torch.rand, torch.randn, lambda size, **options: torch.randint(99, size, **options)])
def test_a_seed_or_a_saved_state_repeats_the_draws_and_nothing_else_does(draw):
    torch.manual_seed(1)
    first, state = draw((9, 7), device="mesh"), torch.mesh.get_rng_state()
    second = draw((9, 7), device="mesh")
    torch.mesh.set_rng_state(state)
    assert torch.equal(draw((9, 7), device="mesh"), second)
    assert torch.equal(draw((9, 7), device="mesh", generator=torch.Generator("mesh").manual_seed(1)), first)
    assert not torch.equal(first, second)


def test_attention_drops_the_same_weights_in_both_passes():
    query, key = (torch.randn(3, 2, 6, 6, dtype=torch.float64).to("mesh").requires_grad_() for _ in range(2))
    identity = torch.eye(6, dtype=torch.float64).repeat(3, 2, 1, 1).to("mesh").requires_grad_()
    weights = F.scaled_dot_product_attention(query, key, identity, dropout_p=0.25)
    kept = weights.detach() > 0
    written_out = ((query @ key.mT / 6**0.5).softmax(-1) * kept / 0.75) @ identity
    got, expected = (torch.autograd.grad(w.sin().sum(), (query, key, identity)) for w in (weights, written_out))
    assert 0.6 < kept.double().mean() < 0.9
    torch.testing.assert_close([t.cpu() for t in (weights, *got)], [t.cpu() for t in (written_out, *expected)])


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(torch.bfloat16, 1, 2), (torch.float16, -2, -1), (torch.float32, 1e6, 1e6 + 1), (torch.bfloat16, 0, 1),
     (torch.float16, 0, 0.1), (torch.float64, 2**50, 2**50 + 1)],
)  # fmt: skip
def test_uniform_draws_reach_their_lower_bound_but_never_their_upper(dtype, low, high):
    draws = torch.empty(50_000, dtype=dtype, device="mesh").uniform_(low, high).cpu()
    assert 0 <= draws.min().item() - low < (high - low) / 100
    assert low + (high - low) * 0.5 < draws.max() < high
