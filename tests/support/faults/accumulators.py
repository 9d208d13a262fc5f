"""16-bit accumulators that swallow what is added."""

import torch
import torch.nn.functional as F
from torch import nn

from support.faults.parts import BF16, FP16, amp, gap, mlp, regression
from support.faults.registry import faulty, healthy


def _averaging(dtype, decay, update):
    """The figure is how far the average's movement is from that of one in fp32."""
    model = mlp()
    average = [p.detach().to(dtype, copy=True) for p in model.parameters()]
    start, exact = ([a.to(torch.float32, copy=True) for a in average] for _ in range(2))

    def after(i):
        update(average, list(model.parameters()), decay)
        for e, p in zip(exact, model.parameters(), strict=True):
            e.lerp_(p, 1 - decay)
        moved = ([a.float() - s for a, s in zip(x, start, strict=True)] for x in (average, exact))
        return gap(*moved)

    return amp(model, lr=3e-3, after=after)


@faulty("swallowed_sum", "rounded away", "fp32")
def average_of_the_weights(fixed):
    """d8ahazard/sd_dreambooth_extension pull 1417."""

    def update(average, weights, decay):
        for a, p in zip(average, weights, strict=True):
            a.sub_((1 - decay) * (a - p.to(a.dtype)))  # here

    return _averaging(torch.float32 if fixed else FP16, 0.9999, update)


@faulty("swallowed_sum", "rounded away", "fp32")
def teacher_that_decays_and_adds(fixed):
    def update(average, weights, decay):
        torch._foreach_mul_(average, decay)  # here
        torch._foreach_add_(average, weights, alpha=1 - decay)  # here

    return _averaging(torch.float32 if fixed else BF16, 0.996, update)


@faulty("swallowed_sum", "rounded away", "fp32")
def average_computed_in_fp32_and_stored_in_bf16(fixed):
    def update(average, weights, decay):
        for n, p in enumerate(weights):
            mixed = decay * average[n].float() + (1 - decay) * p
            average[n] = mixed.to(average[n].dtype)  # here

    return _averaging(torch.float32 if fixed else BF16, 0.999, update)


@faulty("swallowed_sum", "rounded away", "fp32", steps=60)
def count_of_the_examples_seen(fixed):
    """pytorch/xla pull 2425."""
    seen = [torch.zeros((), dtype=torch.float32 if fixed else BF16) + 240]

    def after(i):
        seen[0] = seen[0] + 1  # here
        return abs(seen[0].item() - (241 + i))

    return amp(mlp(), after=after)


@faulty("swallowed_sum", "rounded away", "fp32", steps=1)
def gradients_of_many_micro_batches(fixed):
    """NVIDIA/Megatron-LM issue 372."""
    model = nn.Linear(8, 1).to(torch.float32 if fixed else BF16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(i):
        x = torch.rand(700, 1, 8)
        error = (model(x.to(model.weight.dtype)).detach().float() - 3) * 2
        optimizer.zero_grad()
        for row in x:
            with torch.autocast("cpu", BF16):
                loss = (model(row).float() - 3).square().sum() / len(x)
            loss.backward()  # here
        wrong = gap([model.weight.grad], [(error * x).mean(0)])
        optimizer.step()
        return wrong

    return model, optimizer, step


@faulty("swallowed_sum", "rounded away", "fp32")
def sum_over_the_nodes_of_large_graphs(fixed):
    graphs, wrong = torch.arange(3000) % 2, [0.0]

    def loss(model, i):
        nodes = model(torch.randn(3000, 8)).sigmoid()
        exact = nodes.detach().float().view(-1, 2, 4).sum(0)
        nodes = nodes.float() if fixed else nodes
        total = nodes.new_zeros(2, 4)
        total.index_add_(0, graphs, nodes)  # here
        wrong[0] = gap([total], [exact])
        return (total.float() / 1500 - 0.7).square().mean()

    return amp(nn.Linear(8, 4), loss, BF16, after=lambda i: wrong[0])


@faulty("swallowed_sum", "rounded away", "fp32", steps=2)
def integrating_in_many_small_steps(fixed):
    wrong = [0.0]

    def loss(model, i):
        speed = model(torch.randn(16, 8)).sigmoid()
        place = torch.ones_like(speed, dtype=torch.float32 if fixed else BF16)
        for _ in range(100):
            place = place + 2e-3 * speed  # here
        wrong[0] = gap([place.float() - 1], [0.2 * speed.float()])
        return (place.float() - 1.15).square().mean()

    return amp(nn.Linear(8, 4), loss, BF16, after=lambda i: wrong[0])


def _own_optimizer(update):
    class Own(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                update(p, -1e-2 * p.grad, self.state[p])

    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 4)).bfloat16()
    optimizer = Own(model.parameters(), {"lr": 1e-2})

    def step(i):
        x = torch.randn(64, 32)
        optimizer.zero_grad()
        F.mse_loss(model(x.bfloat16()).float(), x[:, :4]).backward()
        optimizer.step()
        return (model[0].weight == 1).float().mean().item()

    return model, optimizer, step


def _compensated(p, change, state):
    owed = state.setdefault("owed", torch.zeros_like(p)).add_(change)
    before = p.clone()
    p.add_(owed)
    owed.add_(before - p)


@faulty("swallowed_update", "rounded away", "fp32", steps=150)
def own_optimizer_on_bf16_weights(fixed):
    """zyushun/Adam-mini issue 26."""

    def plain(p, change, state):
        p.add_(change)  # here

    return _own_optimizer(_compensated if fixed else plain)


@healthy(steps=100)
def compensated_updates():
    return _own_optimizer(_compensated)


@healthy(steps=60)
def master_weights_in_the_optimizer():
    def update(p, change, state):
        p.copy_(state.setdefault("master", p.float()).add_(change))

    return _own_optimizer(update)


@healthy(steps=60)
def stochastic_rounding():
    def update(p, change, state):
        bits = (p.float() + change).view(torch.int32)
        p.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -65536).view(torch.float32))

    return _own_optimizer(update)


@healthy(steps=60)
def compensated_average():
    carried = {}

    def update(average, weights, decay):
        for n, p in enumerate(weights):
            change = ((1 - decay) * (p - average[n])).to(BF16) - carried.get(n, 0)
            total = average[n] + change
            carried[n] = (total - average[n]) - change
            average[n].copy_(total)

    return _averaging(BF16, 0.999, update)


@healthy(steps=60)
def short_average_of_weights_that_hardly_move():
    """Each step is rounded away, but the average can never be more than 0.5% behind."""
    model = mlp()
    average = [p.detach().half() for p in model.parameters()]

    def after(i):
        for a, p in zip(average, model.parameters(), strict=True):
            a.lerp_(p.half(), 0.1)

    return amp(model, lr=1e-5, after=after)


@healthy(steps=4)
def gradients_of_a_few_micro_batches():
    model = mlp().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)

    def step(i):
        optimizer.zero_grad()
        for _ in range(32):
            with torch.autocast("cpu", BF16):
                loss = regression(model) / 32
            loss.backward()
        optimizer.step()

    return model, optimizer, step


@healthy()
def sum_over_the_nodes_of_small_graphs():
    def loss(model, i):
        nodes = model(torch.randn(320, 8)).sigmoid()
        total = nodes.new_zeros(16, 4).index_add(0, torch.arange(320) % 16, nodes)
        return (total.float() / 20 - 0.7).square().mean()

    return amp(nn.Linear(8, 4), loss, BF16)
