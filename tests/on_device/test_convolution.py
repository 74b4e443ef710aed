"""In single precision, in which a plan keeps images channels-last."""

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same_as_eager

FOLLOWERS = {
    "pools": lambda y: (F.max_pool2d(y, 3, 2, 1), F.avg_pool2d(y, 2), F.adaptive_avg_pool2d(y, 3)),
    "resizing": lambda y: [F.interpolate(y, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")],
    "norms": lambda y: (F.batch_norm(y, None, None, training=True), F.group_norm(y, 2), F.instance_norm(y)),
    "views": lambda y: (y.flatten(1).tanh(), y[:, 1:5, ::2] * 2, torch.cat([y, y.sin()], 1), F.pixel_shuffle(y, 2)),
}


@pytest.mark.parametrize("follower", FOLLOWERS)
def test_what_follows_a_convolution(follower):
    def network(make):
        x, first, bias, second, third = (
            make(*shape, low=-0.4, high=0.4, dtype=torch.float32)
            for shape in [(5, 3, 11, 9), (8, 3, 3, 3), (8,), (8, 1, 3, 3), (8, 8, 2, 2)]
        )
        y = F.conv2d(F.conv2d(x, first, bias, padding=1).tanh(), second, stride=2, groups=8)
        return FOLLOWERS[follower](F.conv_transpose2d(y, third, stride=2))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_as_eager(network, 1e-3)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_transposed_convolutions(dims):
    def network(make):
        convolve = getattr(F, f"conv_transpose{dims}d")
        x = make(2, 16, *[4] * dims, dtype=torch.float32)
        return [
            convolve(
                x,
                make(16, filters, *[3] * dims, dtype=torch.float32),
                make(filters * options.get("groups", 1), dtype=torch.float32),
                **options,
            )
            for filters, options in [
                (17, {}),
                (5, {"stride": 2, "padding": 1, "output_padding": 1}),
                (8, {"stride": 4, "groups": 2, "output_padding": 2}),
                (1, {"stride": 2, "groups": 16}),
                (3, {"dilation": 2, "padding": 3, "output_padding": 1}),
            ]
        ]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_as_eager(network, 1e-3)
