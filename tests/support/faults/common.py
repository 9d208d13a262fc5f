"""The commonest faults, each with its phase and module, and healthy loops that resemble them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from support.faults.registry import faulty_at, healthy
from support.loops import BF16, FP16, amp, around, data, mlp, mse, pure_half


@faulty_at("overflow", "forward", "1")
def gram_matrix(fixed):
    def gram(h):
        h = (h + 3) * (1 if fixed else 200)
        g = h @ h.T  # here
        return h * g.float().softmax(-1).mean(1, keepdim=True)

    return amp(around(gram))


@faulty_at("overflow", "forward")
def overflow_in_place_in_a_function(fixed):
    def loss(model, i):
        total = model(data()[0]).abs() + 1
        total = total.float() if fixed else total
        for _ in range(17 if i == 5 else 1):
            total += total.detach()  # here
        return total.float().log().mean()

    return amp(mlp(), loss)


@faulty_at("overflow", "forward", "1")
def softmax_by_hand(fixed):
    def softmax(h):
        h = 200 * h.float()
        e = (h - h.amax(1, keepdim=True) * fixed).exp()  # here
        return e / e.sum(1, keepdim=True)

    return amp(around(softmax), dtype=BF16)


@faulty_at("overflow", "forward", "1")
def norm_layer_that_gives_zeros(fixed):
    def rms_norm(h):
        h = 3000 * (h.float() if fixed else h)
        mean_square = (h * h).mean(-1, keepdim=True)  # here
        return h * mean_square.rsqrt()

    return amp(around(rms_norm))


@faulty_at("overflow", "backward", "1")
def gradient_too_large_for_any_scale(fixed):
    def normalise(h):
        h = h * (torch.arange(32)[:, None] != 3)
        return F.normalize(h.float(), eps=0.1 if fixed else 1e-12)  # here

    return amp(around(normalise))


@faulty_at("lost_constant", "forward", "1")
def mask_times_constant(fixed):
    def attend(h):
        hidden = (torch.arange(32)[:, None] == 3).to(h.dtype)
        bias = hidden * (-1e4 if fixed else -1e9)  # here
        return (h + bias).softmax(-1)

    return amp(around(attend))


@faulty_at("masked_row", "forward", "1")
def row_of_minus_infinity(fixed):
    def attend(h):
        h = h.masked_fill(torch.arange(32)[:, None] == 3, -1e4 if fixed else -math.inf)
        return h.softmax(-1)  # here

    return amp(around(attend))


@faulty_at("lost_epsilon", "forward", "1")
def epsilon_in_a_divisor(fixed):
    def normalise(h):
        h = (h.float() if fixed else h) * (torch.arange(32)[:, None] != 3)
        size = h.abs().amax(1, keepdim=True) + 1e-8  # here
        return h / size.detach()

    return amp(around(normalise))


@faulty_at("lost_epsilon", "forward")
def clamp_just_below_one(fixed):
    def loss(model, i):
        logits = model(data()[0]) + 12
        p = (logits.float() if fixed else logits).sigmoid().clamp(1e-6, 1 - 1e-6)  # here
        return -(1 - p).log().mean()

    return amp(mlp(), loss, BF16)


@faulty_at("singularity", "forward")
def log_of_zero(fixed):
    def loss(model, i):
        return -(model(data()[0]).float().relu() + fixed).log().mean()  # here

    return amp(mlp(), loss, BF16)


@faulty_at("singularity", "backward")
def distance_to_itself(fixed):
    def loss(model, i):
        z = model(data()[0]).float()
        squares = (z[:, None] - z).square().sum(-1)
        return (squares + 1e-6 * fixed).sqrt().mean()  # here

    return amp(mlp(4), loss)


@faulty_at("singularity", "backward", "1")
def angle_of_parallel_vectors(fixed):
    def angle(h):
        return (h.clamp(-0.999, 0.999) if fixed else h).acos()  # here

    def saturate(h):
        return angle((20 * h.float()).tanh())

    return amp(around(saturate), dtype=BF16)


@faulty_at("masked_singularity", "backward")
def where_after_root(fixed):
    def loss(model, i):
        x = model(data()[0]).float()
        root = (torch.where(x > 0, x, 1) if fixed else x).sqrt()  # here
        return torch.where(x > 0, root, 0).mean()

    return amp(mlp(8), loss)


@faulty_at("masked_singularity", "backward")
def where_after_log(fixed):
    def loss(model, i):
        p = model(data()[0]).float().square() * (torch.arange(8) > 0)
        log = (torch.where(p > 0, p, 1) if fixed else p).log()  # here
        return torch.where(p > 0, log, 0).mean()

    return amp(mlp(8), loss, BF16)


@faulty_at("bad_input", "input")
def nan_from_numpy(fixed):
    def loss(model, i):
        table = np.ones((32, 8), "float32")
        table[3, 3] = np.nan if i == 4 and not fixed else 0
        x = torch.from_numpy(table)  # here
        return model(x).float().square().mean()

    return amp(mlp(), loss)


@faulty_at("bad_input", "input")
def infinite_target_made_beforehand(fixed):
    targets = torch.randn(40, 32, 1)
    targets[6, 0] = 0 if fixed else math.inf

    def loss(model, i):
        return F.mse_loss(model(data()[0]).float(), targets[i])  # here

    return amp(mlp(), loss, BF16)


@faulty_at("bad_input", "input")
def nan_target_times_mask(fixed):
    def loss(model, i):
        x, y = data()
        y[7] = math.nan if i == 5 else 0  # here
        known = ~y.isnan()
        return ((model(x).float() - (y.nan_to_num() if fixed else y)) ** 2 * known).mean()

    return amp(mlp(), loss, BF16)


@faulty_at("singularity", "input")
def standardising_a_constant_column(fixed):
    def loss(model, i):
        x = F.pad(torch.randn(32, 7), (0, 1))
        x = (x - x.mean(0)) / (x.std(0) + fixed)  # here
        return model(x).float().square().mean()

    return amp(mlp(), loss)


@faulty_at("empty_mean", "forward")
def every_label_ignored(fixed):
    def loss(model, i):
        labels, reduction = torch.full((32,), -100 if i == 3 else 1), "sum" if fixed else "mean"
        return F.cross_entropy(model(data()[0]), labels, reduction=reduction)  # here

    return amp(mlp(3), loss)


@faulty_at("empty_mean", "forward")
def no_positive_in_the_batch(fixed):
    def loss(model, i):
        out, chosen = model(data()[0]).float(), torch.arange(32) < (0 if i == 3 else 5)
        return out[chosen].sum() if fixed else out[chosen].mean()  # here

    return amp(mlp(), loss)


@faulty_at("empty_mean", "forward")
def masked_mean_by_hand(fixed):
    def loss(model, i):
        out, mask = model(data()[0]).float(), torch.full((32, 1), float(i != 3))
        return (out * mask).sum() / mask.sum().clamp(min=int(fixed))  # here

    return amp(mlp(), loss)


@faulty_at("poisoned_buffer", "forward", "1")
def finite_outlier(fixed):
    def loss(model, i):
        x, y = data()
        return F.mse_loss(model(x * (1e4 if i == 6 and not fixed else 1)).float(), y)  # here

    return amp(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), loss, BF16)


@faulty_at("overflow", "forward", "1")
def running_sum_in_a_half_buffer(fixed):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(1, dtype=torch.float32 if fixed else FP16))

        def forward(self, x):
            self.total += 9000  # here
            return x

    return amp(nn.Sequential(nn.Linear(8, 1), Counter()))


@faulty_at("divergence", "optimizer")
def learning_rate_too_high(fixed):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01 if fixed else 3)

    def step(i):
        optimizer.zero_grad()
        mse(model, i).backward()
        optimizer.step()  # here

    return model, optimizer, step


@faulty_at("optimizer_nan", "optimizer")
def rmsprop_on_half_weights(fixed):
    model = mlp().to(dtype := torch.float32 if fixed else FP16)
    model[0].bias.data[0] = -9  # a dead unit, whose gradient is 0
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)

    def step(i):
        pure_half(model, optimizer, dtype)
        optimizer.step()  # here

    return model, optimizer, step


@faulty_at("swallowed_update", "optimizer")
def bf16_weights(fixed):
    model = mlp().to(dtype := torch.float32 if fixed else BF16)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(i):
        pure_half(model, optimizer, dtype)
        optimizer.step()  # here

    return model, optimizer, step


@faulty_at("scaler_rebuilt", "loop", steps=30)
def scaler_for_each_epoch(fixed):
    model, scalers = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())

    def step(i):
        if i == 0 or (i % 8 == 0 and not fixed):
            scalers.append(torch.amp.GradScaler("cpu", 2.0**20))  # here
        optimizer.zero_grad()
        with torch.autocast("cpu", FP16):
            loss = mse(model, i)
        scalers[-1].scale(loss).backward()
        scalers[-1].step(optimizer)
        scalers[-1].update()

    return model, optimizer, step


@faulty_at("scale_collapse", "loop", steps=35)
def scale_pinned_too_high(fixed):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = torch.optim.Adam(model.parameters())

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", FP16):
            loss = mse(model, i)
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # here
        scaler.update(None if fixed else 2.0**24)

    return model, optimizer, step


@faulty_at("clipped_before_unscale", "loop")
def clipping_the_norm(fixed):
    def clip(scaler, optimizer):
        if fixed:
            scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)  # here

    return amp(model := mlp(), between=clip)


@faulty_at("clipped_before_unscale", "loop")
def clipping_values_with_a_fused_optimizer(fixed):
    def clip(scaler, optimizer):
        if fixed:
            scaler.unscale_(optimizer)
        clip_grad_value_(model.parameters(), 0.5)  # here

    model = mlp()
    return amp(model, optimizer=torch.optim.Adam(model.parameters(), fused=True), between=clip)


@faulty_at("unscaled_twice", "loop")
def dividing_by_the_scale_by_hand(fixed):
    def unscale(scaler, optimizer):
        for p in [] if fixed else model.parameters():
            p.grad.div_(scaler.get_scale())  # here

    return amp(model := mlp(), between=unscale)


@faulty_at("unscaled_twice", "loop")
def optimizers_that_share_weights(fixed):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 256.0)
    first = torch.optim.SGD((model[0] if fixed else model).parameters())
    second = torch.optim.SGD(model[2].parameters())

    def step(i):
        model.zero_grad()
        scaler.scale(mse(model, i)).backward()
        scaler.step(first)
        scaler.step(second)  # here
        scaler.update()

    return model, [first, second], step


@faulty_at("never_unscaled", "loop")
def optimizer_stepped_directly(fixed):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 256.0, enabled=not fixed)
    optimizer = torch.optim.Adam(model.parameters())

    def step(i):
        optimizer.zero_grad()
        scaler.scale(mse(model, i)).backward()
        optimizer.step()  # here

    return model, optimizer, step


@faulty_at("singularity", "loop")
def normalising_a_zero_gradient(fixed):
    def normalise(scaler, optimizer):
        grad = model[2].bias.grad.mul_(0)
        grad.copy_(grad / (grad.norm().expand(1) + fixed))  # here

    return amp(model := mlp(), dtype=BF16, between=normalise)


@faulty_at("gradient_underflow", "backward")
def tiny_loss_without_a_scaler(fixed):
    def loss(model, i):
        return 1e-7 * model(data()[0]).float().square().mean()  # here

    return amp(mlp(), loss, enabled=fixed)


@faulty_at("merged_integers", "forward")
def positions_in_bf16(fixed):
    def loss(model, i):
        out = model(data()[0])
        positions = torch.arange(2048).to(torch.float32 if fixed else out.dtype)  # here
        return (out * positions.sin()).float().square().mean()

    return amp(mlp(), loss, BF16)


@faulty_at("merged_integers", "forward", "0")
def timestamps_into_a_layer(fixed):
    def loss(model, i):
        days = torch.arange(256.0).view(32, 8) + (0 if fixed else 19000)
        return model(days).float().mean()  # here

    return amp(mlp(), loss, BF16)


@faulty_at("stale_weight_cache", "loop")
def autocast_around_the_whole_loop(fixed):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def epoch(i):
        with torch.autocast("cpu", BF16, cache_enabled=not fixed):  # here
            for _ in range(3):
                optimizer.zero_grad()
                mse(model, i).backward()
                optimizer.step()

    return model, optimizer, epoch


@healthy()
def causal_mask_with_probing_skips():
    mask = torch.full((32, 32), -math.inf).triu(1)
    attend = lambda h: (h @ h.T + mask).softmax(-1) @ h  # noqa: E731
    return amp(around(attend), init_scale=2.0**22, growth_interval=5)


@healthy()
def fused_attention_with_a_mask_and_skips():
    def attend(h):
        mask = torch.full((32, 32), -1e9).triu(1).to(h.dtype)
        return F.scaled_dot_product_attention(*[h[None, None]] * 3, mask)[0, 0]

    return amp(around(attend), init_scale=2.0**24, growth_interval=5)


@healthy()
def forbidden_classes():
    def loss(model, i):
        logits = model(data()[0]).masked_fill(torch.arange(4) == 3, -math.inf)
        return F.cross_entropy(logits, torch.randint(3, (32,)))

    return amp(mlp(4), loss, init_scale=2.0**24)


@healthy()
def guarded_infinities():
    def loss(model, i):
        x, y = data()
        weights = (1 / (torch.arange(32.0)[:, None] % 4)).nan_to_num(posinf=0)
        y[3] = math.nan
        y = y + 1 / (1 + (200 * x[:, :1]).exp())
        assert math.isnan((torch.zeros(()) / 0).item())  # a metric with nothing to count
        return (weights * (model(x).float() - torch.where(y.isnan(), 0, y)) ** 2).mean()

    return amp(mlp(), loss)


@healthy()
def logged_norm_and_division_by_a_count():
    def between(scaler, optimizer):
        for p in model.parameters():
            p.grad /= 64
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.01, math.inf).item()

    return amp(model := mlp(), between=between, init_scale=2.0**20)


@healthy()
def ctc_with_skips():
    def loss(model, i):
        log_p = model(torch.randn(10, 2, 8)).float().log_softmax(-1)
        return F.ctc_loss(log_p, torch.randint(1, 5, (2, 4)), [10, 10], [4, 4])

    return amp(mlp(5), loss, init_scale=2.0**24)


@healthy()
def zero_initialised_adapter_and_raw_pixels():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    nn.init.zeros_(model[2].weight)

    def loss(model, i):
        return F.mse_loss(model(torch.randint(256, (32, 8)).float()).float(), data()[1])

    return amp(model, loss)


@healthy()
def gan_with_accumulation():
    nets, scaler = nn.ModuleList([mlp(8), mlp()]), torch.amp.GradScaler("cpu", 2.0**19)
    optimizers = [torch.optim.Adam(net.parameters(), 1e-2) for net in nets]

    def step(i):
        for optimizer, sign in zip(optimizers, (1, -1), strict=True):
            optimizer.zero_grad(set_to_none=False)
            for _ in range(2):
                with torch.autocast("cpu", FP16):
                    score = nets[1](nets[0](data()[0])) - nets[1](data()[0])
                scaler.scale(F.softplus(sign * score.float()).mean()).backward()
            scaler.step(optimizer)
        scaler.update()

    return nets, optimizers, step


@healthy()
def teacher_pass_without_gradients():
    def loss(model, i):
        x, y = data()
        with torch.no_grad(), torch.autocast("cpu", BF16, cache_enabled=False):
            teacher = model(x).float()
        return F.mse_loss(model(x).float(), y + 0.1 * teacher)

    return amp(mlp(), loss, BF16)
