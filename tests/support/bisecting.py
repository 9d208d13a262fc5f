"""Programs for `bisect`, each with one kind of fault. The line to blame ends in `# here`."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

FP16, BF16 = torch.float16, torch.bfloat16
CURABLE, SCALER, NOT_PRECISION = {}, {}, {}


def listed(registry):
    return lambda run: registry.setdefault(run.__name__, run)


def mlp(width=16, outputs=1):
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, outputs))


def train(model, loss_of, steps=12, dtype=FP16, lr=0.02, scale=None, kind=torch.optim.Adam):
    optimizer = kind([p for p in model.parameters() if p.requires_grad], lr)
    scaler, losses = torch.amp.GradScaler("cpu", scale or 1, enabled=scale is not None), []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of(torch.randn(16, 4))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


@listed(CURABLE)
def index_from_digits():
    """Widening any earlier line, or the model's cast, cures it too."""
    encoder = nn.Linear(3, 3).bfloat16()
    soft = (encoder(4 * torch.randn(4000, 3).bfloat16()).sin() + 1) * 4.5
    digits = soft.round()
    index = (digits * torch.tensor([1, 10, 100])).sum(-1).long()  # here
    return bool((index % 10 == digits[:, 0]).all())


@listed(CURABLE)
def only_in_backward():
    model = nn.Linear(4, 2, bias=False)

    def loss_of(x):
        out = model(x * 1e-3)
        angle = torch.atan2(out[:, 1], out[:, 0])  # here
        return angle.float().cos().mean()

    train(model, loss_of, steps=3)
    assert model.weight.isfinite().all()


@listed(CURABLE)
def under_a_checkpoint():
    model = mlp(outputs=8)

    def normalise(h):
        h = h * 3000
        return h / (h * h).mean(-1, keepdim=True).sqrt()  # here

    def loss_of(x):
        return checkpoint(normalise, model(x), use_reentrant=False).float().square().mean()

    assert min(train(model, loss_of, steps=3)) > 0.99


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (2**x / (1 + 2**x))  # here


@listed(CURABLE)
def in_a_custom_backward():
    x = torch.tensor([1.0, 20.0], dtype=FP16, requires_grad=True)
    Softplus.apply(x).float().sum().backward()
    return x.grad.isfinite().all()


@listed(CURABLE)
def stored_average():
    weights = [torch.ones(8), torch.ones(3)]
    average = [weight.to(BF16) for weight in weights]  # here
    for _ in range(20):
        torch._foreach_add_(average, weights, alpha=0.001)
    return average[0].min() > 1.01


@listed(CURABLE)
def a_result_that_meets_a_16_bit_layer():
    head = nn.Linear(4, 2).half()
    x = 300 * torch.ones(8, 4).half()
    mean_square = (x * x).mean(-1, keepdim=True)  # here
    normalised = x * mean_square.rsqrt()
    return head(normalised).dtype == normalised.new_zeros(1).half().dtype and normalised.min() > 0.9


@listed(CURABLE)
def a_result_that_fits_16_bits():
    """Left in fp32, it would take the matmul with it."""

    def unit(x):
        return F.normalize(x, dim=-1)  # here

    vectors = unit(torch.eye(8, 4).half())
    return (vectors @ vectors.T).isfinite().all()


@listed(CURABLE)
def an_average_that_copies_a_16_bit_model():
    model = nn.Linear(4, 4).bfloat16()
    average = copy.deepcopy(model).requires_grad_(False)  # here
    before = average.weight.clone()
    model(torch.ones(4).bfloat16())
    average.weight.mul_(0.9999)
    return (average.weight != before).all()


@listed(CURABLE)
def a_decorator_with_a_stale_cache():
    @torch.autocast("cpu", BF16)  # here
    def twice(model, x):
        first = model(x)
        model.bias.data += 1
        return model(x) - first

    return twice(nn.Linear(4, 1), torch.ones(4)).item() > 0.5


@listed(CURABLE)
def in_a_generator():
    def energies(rows):
        for row in rows:
            yield (row * row).mean()  # here

    layer = nn.Linear(4, 4).half()
    for energy in energies(torch.full((2, 4), 300.0).half()):
        layer(torch.ones(4).half())
        assert energy.isfinite()


@listed(CURABLE)
def in_the_head_of_a_loop():
    layer, x = nn.Linear(4, 4).half(), torch.full((4,), 300.0).half()
    for square in x * x:  # here
        layer(x)
        assert square.isfinite()


@listed(CURABLE)
def bf16_for_numpy():
    with torch.autocast("cpu", BF16):
        scores = mlp()(torch.ones(4))
    scores.detach().numpy()  # here


@listed(CURABLE)
def a_16_bit_default():
    torch.set_default_dtype(BF16)  # here
    total = torch.zeros(1)
    total += 257
    return total.item() == 257


@listed(CURABLE)
def two_lines():
    x = torch.full((4,), 300.0, dtype=FP16)
    first = (x * x).mean()  # here
    unharmed = x.mean()
    second = (x * 1000).mean()  # here
    return torch.stack([first.float(), unharmed.float(), second.float()]).isfinite().all()


@listed(CURABLE)
def a_loss_beside_its_model():
    model, x = mlp(), torch.randn(64, 4)
    with torch.autocast("cpu", FP16):
        loss = (model(x) - 300).abs().mul(300).mean()  # here
    return loss.isfinite()


@listed(CURABLE)
def one_layer_of_a_sequential():
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(5)], nn.LayerNorm(8), nn.Linear(8, 8))
    nn.init.constant_(model[4].bias, 1e5)
    with torch.autocast("cpu", FP16):
        return model(torch.randn(16, 8)).isfinite().all()  # here


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 0.93 * 5.0 ** -(torch.arange(8) / 8))
        self.mix = nn.Linear(8, 8, bias=False)
        nn.init.eye_(self.mix.weight)

    def forward(self, positions):
        angles = positions.float()[:, None] * self.rates.float()
        return self.mix(angles.sin().to(self.mix.weight.dtype))


@listed(CURABLE)
def a_buffer_that_a_cast_rounds():
    exact, positions = Encoder(), torch.arange(0, 9000, 100)
    model = copy.deepcopy(exact).to("cpu", BF16)  # here
    return (model(positions).float() - exact(positions)).abs().max() < 0.02


@listed(CURABLE)
def weights_that_need_fp32():
    model = mlp().bfloat16()  # here
    before = model[0].weight.detach().clone()
    train(model, lambda x: model(x).float().square().mean(), steps=3, dtype=BF16, lr=1e-5)
    return (model[0].weight != before).float().mean() > 0.9


@listed(CURABLE)
def a_stale_weight_cache():
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.autocast("cpu", BF16):  # here
        for _ in range(20):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x[:, :1] + 3)
            loss.backward()
            optimizer.step()
    assert loss < 0.1


@listed(CURABLE)
def an_operator_without_a_16_bit_kernel():
    x = torch.eye(3, dtype=BF16)
    doubled = x * 2
    torch.linalg.inv(doubled)  # here


def scaled_loop(step, target=1.0, lr=0.1):
    model = nn.Linear(4, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr), torch.amp.GradScaler("cpu")
    for _ in range(30):
        x = torch.randn(32, 4)
        optimizer.zero_grad()
        with torch.autocast("cpu", FP16):
            loss = F.mse_loss(model(x), target * x[:, :1])
        scaler.scale(loss).backward()
        step(model, optimizer, scaler)
    assert loss < 0.1 * target**2


@listed(SCALER)
def never_unscaled():
    scaled_loop(lambda model, optimizer, scaler: optimizer.step())


@listed(SCALER)
def clipped_while_scaled():
    def step(model, optimizer, scaler):
        nn.utils.clip_grad_norm_(model.parameters(), 3.0)
        scaler.step(optimizer)
        scaler.update()

    scaled_loop(step)


@listed(SCALER)
def a_plain_step_as_well():
    def step(model, optimizer, scaler):
        scaler.step(optimizer)
        scaler.update()
        optimizer.step()

    scaled_loop(step, target=10)


@listed(NOT_PRECISION)
def a_rate_that_is_too_high():
    model = mlp()
    losses = train(model, lambda x: F.mse_loss(model(x), x[:, :1]), lr=5, kind=torch.optim.SGD)
    assert losses[-1] < losses[0]


@listed(NOT_PRECISION)
def nan_data_that_a_scaler_skips():
    """Without the scaler nothing is skipped, so the check passes, but on ruined weights."""
    model, steps = mlp(), itertools.count()
    before = copy.deepcopy(model)
    train(model, lambda x: model(x * (next(steps) < 0) / 0).float().mean(), scale=256.0)
    assert not torch.equal(model[0].weight, before[0].weight)


def healthy(dtype=FP16, scale=2.0**16, steps=40):
    model = mlp()
    train(model, lambda x: F.mse_loss(model(x), x[:, :1]), steps, dtype, scale=scale)
