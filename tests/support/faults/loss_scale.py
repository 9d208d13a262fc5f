"""Paths that lose the loss scale, or keep it where they should not."""

import torch
import torch.nn.functional as F
from torch import nn

from support.faults.parts import FP16, amp, mlp, regression
from support.faults.registry import faulty, healthy


def _scaled(model, backward, scale=1024.0, lr=0.05):
    """`backward(scaler, optimizer)` makes the gradients and returns the figure."""
    optimizer = torch.optim.SGD(model.parameters(), lr)
    scaler = torch.amp.GradScaler("cpu", scale)

    def step(i):
        optimizer.zero_grad()
        figure = backward(scaler, optimizer)
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        return float(figure.detach()) if scaler.get_scale() >= before else float("inf")

    return model, optimizer, step


def _loss(model):
    with torch.autocast("cpu", FP16):
        return regression(model)


@faulty("lost_scale", "ignores", "incoming", steps=40)
def ready_made_gradient(fixed):
    """ashawkey/stable-dreamfusion issue 158."""

    class Inject(torch.autograd.Function):
        @staticmethod
        def forward(ctx, image, direction):
            ctx.save_for_backward(direction)
            return direction.square().sum() * direction.numel()

        @staticmethod
        def backward(ctx, incoming):
            (direction,) = ctx.saved_tensors
            return (direction * incoming if fixed else direction), None  # here

    def loss(model, i):
        x = torch.randn(32, 8)
        image = model(x).float()
        guidance = Inject.apply(image, (image.detach() - x) / x.numel())  # here
        return guidance + 0.01 * image.square().mean()

    return amp(mlp(8, 8), loss, scale=65536.0)


@faulty("lost_scale", "not proportional", "incoming", steps=60)
def penalty_added_inside_a_backward(fixed):
    class Sparse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, incoming):
            return incoming + 0.05 * ctx.saved_tensors[0].sign()  # here

    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 1))

    def backward(scaler, optimizer):
        x = torch.randn(32, 8)
        with torch.autocast("cpu", FP16):
            code = model[0](x).float()
            penalty = 0.05 * code.abs().sum() if fixed else 0
            code = code if fixed else Sparse.apply(code)  # here
            loss = F.mse_loss(model[1](code).float(), x[:, :1]) + penalty
        scaler.scale(loss).backward()
        return code.abs().mean()

    return _scaled(model, backward, lr=0.02)


def _penalised(slope_of):
    """The figure is how far the slope is from 1."""
    model = nn.Linear(8, 1)

    def backward(scaler, optimizer):
        x = torch.randn(32, 8, requires_grad=True)
        with torch.autocast("cpu", FP16):
            score = model(x).float().sum()
        scaler.scale((slope_of(score, x, scaler).norm(dim=1) - 1).square().mean()).backward()
        return (model.weight.norm() - 1).abs()

    return _scaled(model, backward, 128.0)


@faulty("kept_scale", "still carries", "get_scale()")
def penalty_on_a_scaled_gradient(fixed):
    """NVIDIA/apex issue 873."""

    def slope_of(score, x, scaler):
        (slope,) = torch.autograd.grad(scaler.scale(score), x, create_graph=True)  # here
        return slope / scaler.get_scale() if fixed else slope

    return _penalised(slope_of)


@faulty("lost_scale", "never scaled", "scaler.scale(")
def penalty_unscaled_but_never_scaled(fixed):
    def slope_of(score, x, scaler):
        score = scaler.scale(score) if fixed else score
        (slope,) = torch.autograd.grad(score, x, create_graph=True)  # here
        return slope * (1 / scaler.get_scale())  # here

    return _penalised(slope_of)


def _two_heads(finish):
    model = nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])

    def backward(scaler, optimizer):
        main, side = _loss(model[0]), _loss(model[1])
        finish(main, side, scaler)
        return side

    return _scaled(model, backward)


@faulty("lost_scale", "not scaled", "scaler.scale(")
def second_loss_without_the_scaler(fixed):
    def finish(main, side, scaler):
        scaler.scale(main).backward()
        (scaler.scale(side) if fixed else side).backward()  # here

    return _two_heads(finish)


@faulty("lost_scale", "an unscaled term", "scaler.scale(")
def term_added_after_scaling(fixed):
    def finish(main, side, scaler):
        total = scaler.scale(main + side) if fixed else scaler.scale(main) + side  # here
        total.backward()

    return _two_heads(finish)


@faulty("kept_scale", "second time", "once", steps=10)
def term_scaled_twice(fixed):
    def finish(main, side, scaler):
        side = side if fixed else scaler.scale(side)  # here
        scaler.scale(main + side).backward()  # here

    return _two_heads(finish)


@faulty("lost_scale", "still scaled", "unscale_", steps=60)
def weight_decay_by_hand(fixed):
    model = nn.Linear(8, 1)

    def backward(scaler, optimizer):
        scaler.scale(_loss(model)).backward()
        if fixed:
            scaler.unscale_(optimizer)
        model.weight.grad.add_(model.weight.detach(), alpha=8.0)  # here
        return model.weight.norm()

    return _scaled(model, backward)


@faulty("clipped_before_unscale", "loss scale of 16", "unscale_", steps=60)
def clipping_at_a_scale_of_16(fixed):
    model = nn.Linear(8, 1)

    def backward(scaler, optimizer):
        scaler.scale(loss := _loss(model)).backward()
        if fixed:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)  # here
        return loss

    return _scaled(model, backward, 16.0)


@faulty("clipped_before_unscale", "loss scale of 1024", "get_scale()", steps=60)
def clamping_in_a_hook(fixed):
    model = nn.Linear(8, 1)

    def backward(scaler, optimizer):
        bound, x = scaler.get_scale() if fixed else 1.0, torch.randn(32, 8)
        with torch.autocast("cpu", FP16):
            y = model(x).float()
        y.register_hook(lambda gradient: gradient.clamp(-bound, bound))  # here
        scaler.scale(loss := F.mse_loss(y, x[:, :1])).backward()
        return loss

    return _scaled(model, backward)


@healthy(steps=40)
def torchs_recipe_for_a_gradient_penalty():
    """A critic and a generator, whose two optimizers share one scaler."""
    maker = nn.Linear(4, 4)
    critic = nn.Sequential(nn.Linear(4, 32), nn.Softplus(), nn.Linear(32, 1))
    optimizers = [torch.optim.Adam(m.parameters(), 3e-2, (0.5, 0.99)) for m in (maker, critic)]
    scaler = torch.amp.GradScaler("cpu")

    def step(i):
        real = (1.5 + 0.5 * torch.randn(64, 4)).requires_grad_()
        optimizers[1].zero_grad()
        with torch.autocast("cpu", FP16):
            fake = maker(torch.randn(64, 4))
            on_real, on_fake = critic(real).float(), critic(fake.detach()).float()
        (slope,) = torch.autograd.grad(scaler.scale(on_real.sum()), real, create_graph=True)
        penalty = (slope / scaler.get_scale()).square().sum(1).mean()
        scaler.scale(F.softplus(-on_real).mean() + F.softplus(on_fake).mean() + penalty).backward()
        scaler.step(optimizers[1])
        optimizers[0].zero_grad()
        with torch.autocast("cpu", FP16):
            fooled = F.softplus(-critic(fake).float()).mean()
        scaler.scale(fooled).backward()
        scaler.step(optimizers[0])
        scaler.update()

    return nn.ModuleDict({"maker": maker, "critic": critic}), optimizers, step


@healthy()
def reversal_straight_through_and_numpy():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, incoming: -0.1 * incoming)

    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x * 16).round() / 16)
        backward = staticmethod(lambda ctx, incoming: incoming)

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, incoming: torch.from_numpy(2 * incoming.numpy()))

    def loss(model, i):
        side = Reverse.apply(model(torch.randn(4, 8))).float().mean()
        return regression(lambda x: Double.apply(Round.apply(model(x).float()))) + 0.01 * side

    return amp(mlp(), loss)


@healthy()
def clipping_to_a_scaled_threshold():
    model = mlp()

    def backward(scaler, optimizer):
        scaler.scale(loss := _loss(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5 * scaler.get_scale())
        return loss

    return _scaled(model, backward, 16.0)


@healthy()
def adversarial_step_and_losses_scaled_together():
    model = mlp()

    def backward(scaler, optimizer):
        x = torch.randn(32, 8, requires_grad=True)
        model(x).sum().backward()  # only for the input's gradient
        optimizer.zero_grad(set_to_none=False)
        (slope,) = torch.autograd.grad(scaler.scale(model(x).sum()), x)
        shifted = x.detach() + 0.01 * slope.sign() + 0.01 * slope / (slope.norm() + 1e-12)
        with torch.autocast("cpu", FP16):
            robust = F.mse_loss(model(shifted).float(), x.detach()[:, :1])
        for part in scaler.scale([robust, _loss(model)]):
            (part / 2).backward()
        for p in model.parameters():
            p.grad.add_(p.grad.mean(), alpha=-1)
        return robust

    return _scaled(model, backward)


@faulty("lost_scale", "not scaled", "scaler.scale(loss)", steps=40)
def caching_the_gradient_of_an_encoders_output(fixed):
    model = mlp()

    def backward(scaler, optimizer):
        x = torch.randn(32, 8)
        with torch.no_grad(), torch.autocast("cpu", FP16):
            output = model(x).float()
        loss = F.mse_loss(output.requires_grad_(), x[:, :1])
        scaled = scaler.scale(loss)
        (cached,) = torch.autograd.grad(scaled if fixed else loss, output)  # here
        with torch.autocast("cpu", FP16):
            model(x).float().backward(cached)
        return loss

    return _scaled(model, backward)
