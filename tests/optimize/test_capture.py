"""Convolutional networks, which are captured and run as programs."""

import copy
import gc
import logging
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

import qruntime as qr
from qruntime_cpu import _native
from tests.optimize.families import falls_back, native_calls

WIDTH = 16
FP32_ERROR = 2**-16


def pair(model, *calibration, scheme="w8a8"):
    """The quantized model, optimized and as it was."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.GroupNorm):
            for tensor in (*layer.parameters(), *list(layer.buffers())[:2]):
                tensor.uniform_(0.5, 1.5)
    static = dict(calibration=list(calibration), static_inputs=True) if calibration else {}
    qr.quantize_model(model.eval(), scheme, method="round", **static)
    plain = copy.deepcopy(model)
    assert qr.optimize(model).path == "native"
    return model, plain


def assert_same(found, expected):
    """A rounding error may tip an input over to the next code, which moves the outputs around it by about a step."""
    assert (found.shape, found.dtype, found.stride()) == (expected.shape, expected.dtype, expected.stride())
    errors = (found - expected).abs().flatten() / expected.abs().max()
    assert errors.median() <= FP32_ERROR and errors.max() <= 2**-6


def run_natively(model, *inputs, programs=None):
    """Fails if any integer convolution runs on its own. A call on new shapes runs each once, to record the graph."""
    model(*copy.deepcopy(inputs)), model(*copy.deepcopy(inputs))
    with native_calls() as calls, pytest.MonkeyPatch.context() as patch:
        patch.delattr(_native, "conv")
        result = model(*inputs)
    assert calls and programs in (None, len(calls))
    return result


def conv(size=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, **options)


class RandomNetwork(nn.Module):
    """Each step reads two earlier tensors of one shape, and may write to the first or give a view of it."""

    STEPS = (
        lambda x, y: x + y,
        lambda x, y: x.add_(y.clone(), alpha=0.5),
        lambda x, y: x * y.sigmoid(),
        lambda x, y: x * y.mean((2, 3), keepdim=True).tanh(),
        lambda x, y: x.relu_(),
        lambda x, y: F.hardswish(x, inplace=True),
        lambda x, y: F.leaky_relu(x, 0.2) - 0.25,
        lambda x, y: x.transpose(2, 3),
        lambda x, y: x.detach(),
        lambda x, y: x.flatten(2).unflatten(2, x.shape[2:]),
        lambda x, y: (x[:, 3:9].mul_(-1.5), y)[1],
        lambda x, y: (x[:, :, 0].zero_(), y)[1],
        lambda x, y: (x.permute(0, 2, 3, 1)[..., ::2].clamp_(-0.3, 0.3), x)[1],
        lambda x, y: x.unflatten(1, (4, 4)).transpose(1, 2).flatten(1, 2),
        lambda x, y: torch.cat([x[:, 5:], y[:, :5]], 1),
        lambda x, y: torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda x, y: F.interpolate(F.max_pool2d(x, 2), scale_factor=2),
        lambda x, y: F.interpolate(F.avg_pool2d(x, 3, 2, 1), scale_factor=2, mode="bilinear"),
        lambda x, y: F.pad(x, (1, 0, 0, 1))[:, :, 1:, :-1],
    )
    LAYERS = (
        conv,
        lambda: conv(1),
        lambda: conv(groups=WIDTH),
        lambda: conv(padding_mode="reflect"),
        lambda: nn.BatchNorm2d(WIDTH),
        lambda: nn.GroupNorm(4, WIDTH),
    )

    def __init__(self, draw, length=14):
        super().__init__()
        self.layers, self.plan = nn.ModuleList([conv()]), []
        for index in range(length):
            sources = [max(index + 1 - int(draw.expovariate(rate)), 0) for rate in (1, 0.3)]
            if is_layer := draw.random() < 0.35:
                self.layers.append(draw.choice(self.LAYERS)())
            self.plan.append(
                (is_layer, len(self.layers) - 1 if is_layer else draw.randrange(len(self.STEPS)), *sources)
            )

    def forward(self, x):
        tensors = [x, self.layers[0](x)]
        for is_layer, index, first, second in self.plan:
            x, y = tensors[first], tensors[second]
            tensors.append(self.layers[index](x) if is_layer else self.STEPS[index](x, y))
        return tensors[1], sum(tensors[2::3]), *tensors[-2:]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(6, 60))])
def test_random_networks_equal_their_unoptimized_selves(seed):
    torch.manual_seed(seed)
    x = torch.randn(2, WIDTH, 12, 12).contiguous(
        memory_format=(torch.contiguous_format, torch.channels_last)[seed % 3 == 2]
    )
    model, plain = pair(RandomNetwork(random.Random(seed)), *[x.clone()] * (seed % 2))
    given, written = x.clone(), x.clone()
    for found, expected in zip((*run_natively(model, given), given), (*plain(written), written), strict=True):
        assert_same(found, expected)


def resnet():
    config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 128], depths=[1, 1])
    return tf.ResNetForImageClassification(config), (torch.randn(2, 3, 64, 64),), 1


def mobilenet():
    return (
        tf.MobileNetV2Model(tf.MobileNetV2Config(depth_multiplier=0.35, initializer_range=0.1)),
        (torch.randn(1, 3, 64, 64),),
        1,
    )


def efficientnet():
    config = tf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=0.1, hidden_dim=1280)
    return tf.EfficientNetModel(config), (torch.randn(1, 3, 64, 64),), 1


def unet():
    blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("UpBlock2D",) * 2)
    model = pytest.importorskip("diffusers").UNet2DModel(block_out_channels=(32, 32), layers_per_block=1, **blocks)
    return model, (torch.randn(2, 3, 16, 16), torch.tensor([5, 700])), None


@pytest.mark.parametrize(
    ("make", "is_static"),
    [
        (resnet, True),
        pytest.param(resnet, False, marks=pytest.mark.full),
        *(pytest.param(make, True, marks=pytest.mark.full) for make in (mobilenet, efficientnet, unet)),
    ],
)
def test_networks_run_whole_and_lose_no_accuracy(make, is_static):
    torch.manual_seed(0)
    model, inputs, programs = make()
    model, plain = pair(model, *[inputs] * is_static)
    exact = copy.deepcopy(plain)
    qr.dequantize_model(exact)
    found, expected, right = run_natively(model, *inputs, programs=programs)[0], plain(*inputs)[0], exact(*inputs)[0]
    assert found.shape == right.shape and (found - right).norm() <= 1.5 * (expected - right).norm()


@pytest.mark.full
def test_the_halves_of_an_autoencoder_are_captured():
    model, plain = pair(pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(32,), latent_channels=4))
    assert {"encoder", "decoder"} <= {name for name, part in qr.optimize(model).parts.items() if part.path == "native"}
    latents = torch.randn(1, 4, 8, 8)
    found, expected = run_natively(model.decode, latents).sample, plain.decode(latents).sample
    assert (found - expected).norm() < 2**-5 * expected.norm()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last, self.strength = conv(), nn.BatchNorm2d(WIDTH), conv(groups=WIDTH), 1.0
        self.register_buffer("mean", torch.rand(WIDTH, 1, 1))

    def forward(self, x):
        return x + self.strength * self.last(self.norm(self.first(x - self.mean)).relu())


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, WIDTH, 8, 8)


def test_changes_to_the_network_are_followed(x):
    model, plain = pair(Block(), x)
    for change in (
        lambda block: None,
        lambda block: block.norm.running_var.mul_(3),
        lambda block: block.mean.data.add_(1),
        lambda block: block.first.weight.mul_(2),
        lambda block: block.last.weight.mul_(2),
        lambda block: block.first.extras.input_scale.mul_(2),
        lambda block: setattr(block, "strength", 4.0),
        lambda block: setattr(block.norm, "bias", nn.Parameter(torch.ones(WIDTH))),
    ):
        change(model), change(plain)
        assert_same(model(x), plain(x))
        run_natively(model, x, programs=1)


def test_other_shapes_stay_on_the_fast_path(x):
    model, plain = pair(Block())
    inputs = x, x[:1], x[:, :, :5]
    for each in inputs:
        assert_same(model(each), plain(each))
    for each in inputs:
        run_natively(model, each, programs=1)


def test_a_captured_network_can_be_moved_and_cast(x):
    model, plain = pair(Block(), x)
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        found, expected = (each.to(dtype)(x.to(dtype)) for each in (model, plain))
        assert found.dtype == dtype and (found - expected).norm() < 2**-6 * expected.norm()
    run_natively(model.cpu(), x)


def test_dynamos_own_limit_on_graphs_does_not_end_the_fast_path(x):
    model, _ = pair(nn.Sequential(conv(), nn.ReLU()))
    with torch._dynamo.config.patch(recompile_limit=1):
        model(x)
        run_natively(model, x[:1], programs=1)


def test_static_convolutions_follow_autocast(x):
    _, model = pair(nn.Sequential(conv(), conv()), x)
    expected = model(x)
    with torch.autocast("cpu"):
        found = model(x.bfloat16())
    assert found.dtype == torch.bfloat16 and (found - expected).norm() < 2**-5 * expected.norm()


def test_a_forward_that_a_removed_hook_has_put_back_is_the_layers_own(x):
    model, _ = pair(nn.Sequential(conv(), nn.ReLU()))
    model[1].forward = model[1].forward
    run_natively(model, x, programs=1)


@pytest.mark.filterwarnings("error::qruntime.FallbackWarning")
def test_an_optimized_network_is_calibrated_with_no_warning(x):
    model, _ = pair(Block())
    qr.quantize_model(qr.dequantize_model(model), "w8a8", calibration=[x], static_inputs=True)
    run_natively(model, x, programs=1)


def test_a_classifier_stays_dynamic_and_may_have_its_channels_last(x):
    model, plain = pair(nn.Sequential(conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 8)), x)
    assert hasattr(model[0], "extras") and not hasattr(model[3], "extras")
    x = x.contiguous(memory_format=torch.channels_last)
    assert (run_natively(model, x) - plain(x)).norm() < 2**-6 * plain(x).norm()


def test_gradients_training_and_bad_inputs_go_to_the_networks_own_forward(x):
    model, plain = pair(Block(), x)
    with pytest.raises(ValueError, match="channels"):
        model.first(x[:, :3])
    with pytest.raises(RuntimeError, match="must match the size"):
        model(x[:, :3])
    run_natively(model, x)
    with torch.enable_grad():
        found, expected = (torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0] for each in (model, plain))
    assert torch.equal(found, expected)
    assert torch.equal(model.train()(x), plain.train()(x)) and model.norm.num_batches_tracked == 1


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x if x.sum() > 0 else -x)


def test_the_report_names_what_cannot_be_captured(x):
    model, plain = pair(Branching())
    parts = qr.optimize(model).parts
    assert (parts[""].path, parts["block"].path) == ("eager", "native") and "cannot capture" in parts[""].reason
    assert_same(run_natively(model, x), plain(x))


def test_a_network_for_one_size_is_optimized_in_silence(x, monkeypatch):
    class Fixed(Block):
        def forward(self, x):
            return super().forward(x) + torch.ones(8, 8)

    records = []
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "callHandlers", records.append)
    model, plain = pair(Fixed())
    assert not records
    assert_same(model.cpu()(x), plain(x))


def test_a_hook_runs(x):
    model, _ = pair(Block())
    seen = []
    model.norm.register_forward_hook(lambda *_: seen.append(1))
    with falls_back(match="hook"):
        model(x)
    assert seen == [1]


def test_a_deleted_network_is_freed(x):
    model, _ = pair(Block())
    run_natively(model, x)
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None
