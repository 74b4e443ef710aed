"""Workers keep what depends on no tensor from one run to the next."""

import torch
from comparing import assert_same_as_eager


def test_a_constant_follows_the_numbers_that_it_is_made_from():
    def steps(make):
        for factor in 2.0, 2.0, 2.0, 3.0, 3.0, 0.0, -0.0, 2.0:
            ramp = torch.arange(1, 13, device=make.device).double().mul(factor).view(3, 4)
            inverse = ramp.T.reciprocal().clamp(-9, 9).tril()
            # The sum may overwrite the constant.
            yield (inverse + make.data(4, 3)).cpu()
            yield ramp[1:].cpu()

    assert_same_as_eager(steps)


def test_draws_are_no_constants():
    draws = [torch.rand(6, device="mesh").cumsum(0).sin().cpu() for _ in range(4)]
    assert len(torch.stack(draws).unique(dim=0)) == 4
