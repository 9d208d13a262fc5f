"""The exceptions that torch raises about mixed precision."""

import torch
import torch.nn.functional as F
from torch import nn

from support.faults.parts import BF16, FP16, amp, mlp, regression
from support.faults.registry import faulty, healthy


def _scaled(model, finish, weights=None):
    optimizer = torch.optim.AdamW(weights or model.parameters(), 1e-2)
    scaler = torch.amp.GradScaler("cpu", 1024.0)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", FP16):
            loss = regression(model)
        finish(loss, scaler, optimizer)
        return loss.item()

    return model, optimizer, step


@faulty("fp16_gradients", "2.weight is fp16", "float()", steps=3)
def adapter_cast_with_the_model(fixed):
    """huggingface/diffusers issue 6442."""
    model = mlp()
    model[0].requires_grad_(False)
    model.half()  # here
    if fixed:
        model[2].float()

    def finish(loss, scaler, optimizer):
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # here
        scaler.update()

    return _scaled(model, finish, list(model[2].parameters()))


@faulty("scaler_misuse", "once", "unscale_", steps=3)
def unscaling_each_micro_batch(fixed):
    def finish(loss, scaler, optimizer):
        for last in (False, True):
            scaler.scale(loss / 2).backward(retain_graph=True)
            if last or not fixed:
                scaler.unscale_(optimizer)  # here
        scaler.step(optimizer)
        scaler.update()

    return _scaled(mlp(), finish)


@faulty("scaler_misuse", "update()", "scaler.update()", steps=3)
def no_update_after_the_step(fixed):
    def finish(loss, scaler, optimizer):
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # here
        if fixed:
            scaler.update()

    return _scaled(mlp(), finish)


@faulty("scaler_misuse", "has a gradient", "optimizer", steps=3)
def optimizer_of_another_model(fixed):
    model = mlp()

    def finish(loss, scaler, optimizer):
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # here
        scaler.update()

    return _scaled(model, finish, list((model if fixed else mlp()).parameters()))


@faulty("dtype_mismatch", "destination", ".to(", steps=3)
def features_written_into_an_fp32_tensor(fixed):
    """roboflow/rf-detr issue 446."""

    def loss(model, i):
        x, canvas = torch.randn(32, 8), torch.zeros(32, 1)
        chosen = x[:, 0] > 0
        found = model(x[chosen])
        canvas[chosen] = found.to(canvas.dtype) if fixed else found  # here
        return F.mse_loss(canvas, x[:, :1].relu())

    return amp(mlp(), loss, BF16)


@faulty("dtype_mismatch", "autocast is off", ".float()", steps=3)
def head_outside_the_autocast_block(fixed):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(i):
        with torch.autocast("cpu", BF16):
            hidden = model[0](torch.randn(32, 8))
        loss = model[2](hidden.float() if fixed else hidden).square().mean()  # here
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step


@faulty("dtype_mismatch", "autocast is off", "torch.autocast", steps=3)
def fp32_images_into_a_half_model(fixed):
    model = nn.Sequential(nn.Conv2d(1, 2, 3)).half()

    @torch.no_grad()
    def step(i):
        with torch.autocast("cpu", FP16, enabled=fixed):
            return model(torch.randn(1, 1, 8, 8)).abs().mean().item()  # here

    return model, None, step


@faulty("dtype_mismatch", "custom", "custom_bwd", steps=3)
def custom_function_without_its_decorators(fixed):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight.T

        @staticmethod
        def backward(ctx, incoming):
            return None, incoming.T @ ctx.saved_tensors[0]  # here

    if fixed:
        Product.forward = staticmethod(torch.amp.custom_fwd(Product.forward, device_type="cpu"))
        Product.backward = staticmethod(torch.amp.custom_bwd(Product.backward, device_type="cpu"))
    model = nn.Linear(8, 1, bias=False)
    return amp(model, lambda model, i: regression(lambda x: Product.apply(x, model.weight)))


@faulty("unsupported_dtype", "NumPy", ".float()", steps=3)
def predictions_to_numpy(fixed):
    def loss(model, i):
        seen = model(torch.randn(4, 8)).detach()
        (seen.float() if fixed else seen).numpy()  # here
        return regression(model)

    return amp(mlp(), loss, BF16)


@faulty("unsupported_dtype", "no kernel", ".float()", steps=3)
def decomposition_of_half_scores(fixed):
    """deepspeedai/DeepSpeed issue 939 is the same with cdist."""
    model = mlp(8, 8).bfloat16()

    @torch.no_grad()
    def step(i):
        scores = model(torch.randn(8, 8).bfloat16())
        return torch.linalg.qr(scores.float() if fixed else scores).R.abs().mean().item()  # here

    return model, None, step


@healthy()
def falling_back_to_fp32_after_a_refusal():
    def loss(model, i):
        x = torch.randn(8, 8)
        scores = model(x)
        with torch.autocast("cpu", enabled=False):
            try:
                mixed = scores @ x
            except RuntimeError:
                mixed = scores.float() @ x
        return mixed.square().mean()

    return amp(mlp(8, 8), loss, BF16)
