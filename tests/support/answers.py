"""Answers to the exercises of lessons 01 to 07.

An answer is a whole source, or a dictionary of replacements to make in the solution.
"""

from typing import NamedTuple


class Told(NamedTuple):
    """Parts of what a wrong answer must be told. If `cause` is empty, it must be told none."""

    measured: str
    cause: str = ""


class Answers(NamedTuple):
    stub: Told  # for the notebook's own stub
    right: list  # answers that are unlike the solution
    wrong: list  # each an answer, and the fields of `Told`


_REBUILT = "in batches:\n        scaler = torch.amp.GradScaler(device.type, 1)"

ANSWERS = {
    "scaler": Answers(
        Told("not written"),
        [
            """
class MyScaler:
    def __init__(self, value, growth_interval):
        self.value, self.interval, self.left = value, growth_interval, growth_interval
    def scale(self, loss):
        return self.value * loss
    def step(self, optimizer):
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        self.bad = any(p.grad.isinf().any() or p.grad.isnan().any() for p in weights)
        if not self.bad:
            for p in weights:
                p.grad = p.grad * (1 / self.value)
            optimizer.step()
    def update(self):
        self.left -= 1
        if self.bad or not self.left:
            self.value *= 0.5 if self.bad else 2
            self.left = self.interval
""",
            {"== self.growth_interval": ">= self.growth_interval"},
            {
                "= value, growth": "= torch.tensor(value), growth",
                "grad.isfinite().all()": "grad.sum().isfinite()",
            },
        ],
        [
            ({"grad /= self.value": "grad = grad / self.value"}, "differ", "still multiplied"),
            ({"grad /= self.value": "grad /= self.value**2"}, "differ"),
            ({"in optimizer.param_groups": "in optimizer.param_groups[:1]"}, "differ"),
            ({"        if self.finite:": "        if True:"}, "you applied it"),
            ({"grad.isfinite().all()": "not grad.isinf().any()"}, "was nan"),
            ({"self.value * 2": "self.value"}, "It doubles"),
            ({"self.value /= 2": "self.value /= 4"}, "It halves"),
            ({"if self.finite else 0": "if self.finite else self.good_steps"}, "counts from 0"),
        ],
    ),
    "one_update": Answers(
        Told("stepped 4 times"),
        [
            """
def one_update(model, optimizer, scaler, parts):
    with torch.autocast(parts[0][0].device.type, torch.float16):
        loss = torch.stack([F.cross_entropy(model(x), y) for x, y in parts]).mean()
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
""",
            {"len(parts)": "4", "zero_grad()": "zero_grad(set_to_none=False)"},
            {
                " / len(parts)": "",
                "    nn.utils": "    for p in model.parameters(): p.grad /= 4\n    nn.utils",
            },
        ],
        [
            ({"    scaler.unscale_(optimizer)\n": ""}, "needs no clipping", "still scaled"),
            ({" / len(parts)": ""}, "a norm of 0.04", "are summed"),
            ({"len(parts)": "len(parts) / 256"}, "needs no clipping"),
            ({"labels) /": 'labels, reduction="sum") /'}, "a norm of 0.08"),
            ({"        with": "        optimizer.zero_grad()\n        with"}, "norm", "last part"),
            ({"clip_grad_norm_": "clip_grad_value_"}, "should be clipped to 1"),
            ({"    optimizer.zero_grad()\n": ""}, "right on its own", "old gradients"),
            ({"    scaler.update()": ""}, "leaves it at 512"),
            (
                {
                    "nn.utils.clip": "norm = nn.utils.clip",
                    "    scaler.step": "    if not norm.isfinite(): return\n    scaler.step",
                },
                "should halve. It stays at",
            ),
            ({"torch.float16": "torch.bfloat16"}, "ran in bf16"),
            ({"scaler.step(optimizer)": "optimizer.step()"}, "Skip it"),
        ],
    ),
    "rescale": Answers(
        Told("not written"),
        [
            """
def rescale(conv, bn):
    for channel, variance in enumerate(bn.running_var.tolist()):
        conv.weight.data[channel] *= (variance + bn.eps) ** -0.5
        bn.running_mean[channel] *= (variance + bn.eps) ** -0.5
    bn.running_var = torch.ones_like(bn.running_var)
""",
            """
def rescale(conv, bn):
    factor = ((1 + bn.eps) / (bn.running_var + bn.eps)).sqrt()
    conv.weight = nn.Parameter(conv.weight * factor[:, None, None, None])
    bn.running_mean = bn.running_mean * factor
    bn.running_var[:] = 1
""",
        ],
        [
            ({"    bn.running_mean.div_(sigma)\n": ""}, "off by", "running_mean is left"),
            ({"running_mean.div_": "running_mean.mul_"}, "off by"),
            ({".sqrt()": ""}, "off by", "divide by the variance"),
            ({" + bn.eps": ""}, "off by", "leaves out bn.eps"),
            ({" + bn.eps": " + 1e-5"}, "bn.eps = 0.001"),
            ({"conv.weight.div_(sigma.view(-1, 1, 1, 1))": "bn.weight /= sigma"}, "γ or β"),
            ({"    bn.running_var.fill_(1 - bn.eps)": ""}, "should be 1 in every channel"),
        ],
    ),
    "start_epoch": Answers(
        Told("body.0.bn (BatchNorm2d) is in train mode"),
        [
            """
def start_epoch(model):
    for layer in model.modules():
        layer.training = "BatchNorm" not in type(layer).__name__
        for weight in layer.parameters(recurse=False):
            weight.requires_grad = layer.training
""",
            """
def start_epoch(model):
    def freeze(layer):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train(False)
            layer.weight.requires_grad = layer.bias.requires_grad = False
    return model.train().apply(freeze)
""",
        ],
        [
            ({" | nn.BatchNorm3d": ""}, "(BatchNorm3d) is in train mode"),
            ({"nn.BatchNorm1d | ": ""}, "(BatchNorm1d) is in train mode"),
            ({"nn.BatchNorm3d": "nn.BatchNorm3d | nn.LayerNorm"}, "(LayerNorm) is in eval mode"),
            ({"    model.train()\n": ""}, "The model itself is in eval mode"),
            ({"layer.requires_grad_": "layer.weight.requires_grad_"}, "γ or β is still trained"),
            ({"layer.requires_grad_": "model.requires_grad_"}, "(Conv2d) has frozen weights"),
            ({"layer.eval()": "layer.eval().reset_running_stats()"}, "running_mean has changed"),
        ],
    ),
    "largest_scale": Answers(
        Told("not written"),
        [
            """
def largest_scale(gradients):
    scale = 2**40
    while any((g * scale).half().isinf().any() for g in gradients.values()):
        scale /= 2
    return torch.tensor(scale)
""",
            """
def largest_scale(gradients):
    peak = torch.cat([g.abs_().flatten() for g in gradients.values()]).max()
    return (torch.finfo(torch.float16).max / peak).log2().floor().exp2()
""",
        ],
        [
            ({".abs().max()": ".norm()"}, "Twice that would fit", "each gradient's norm"),
            ({".abs()": ""}, "which overflows fp16", "without abs()"),
            ({"floor": "ceil"}, "which overflows fp16", "rounded up"),
            ({"return 2.0": "return 2 * 2.0"}, "which overflows fp16"),
            ({"65504": "65536"}, "becomes -65530"),
            ({"math.floor": "int"}, "scale of 0.25"),
            ({"2.0 ** ": ""}, "scale of 8", "return the exponent"),
            ({"math.floor": ""}, "not a power of two"),
            ({"65504": "16000"}, "Twice that would fit"),
        ],
    ),
    "count_skips": Answers(
        Told("next step uses scale 2048", "new scaler on every step"),
        [
            """
def train(generator, perceptual, optimizer, batches):
    scaler = torch.amp.GradScaler(batches[0][0].device.type, init_scale=2**11)
    skipped = []
    for low, high in batches:
        with torch.autocast(low.device.type, torch.float16):
            loss = perceptual(high, generator(low))
        scaler.scale(loss).backward()
        skipped.append(not all(p.grad.isfinite().all() for p in generator.parameters()))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return sum(skipped)
""",
            {"GradScaler(device.type)": "GradScaler(device.type, init_scale=1.0)"},
            {"GradScaler(device.type)": "GradScaler(device.type, 2.0**24, backoff_factor=0.25)"},
            {
                "        scaler.step": "        scaler.unscale_(optimizer)\n"
                "        torch.nn.utils.clip_grad_norm_(generator.parameters(), 1)\n"
                "        scaler.step"
            },
        ],
        [
            ({"scaler.get_scale() < before": "not loss.isfinite()"}, "your function returns 0"),
            (
                {
                    "GradScaler(device.type)": "GradScaler(device.type, init_scale=1.0)",
                    "scaler.get_scale() < before": "not loss.isfinite()",
                },
                "your function returns 0",
            ),
            ({"< before": "!= before"}, "steps were skipped"),
            ({"in batches:": _REBUILT}, "next step uses scale 1,", "new scaler on every step"),
            ({"scaler.update()": "scaler.update(2048.0)"}, "next step uses scale 2048"),
            ({"        optimizer.zero_grad()\n": ""}, "0 updates were applied", "still in .grad"),
            ({"low), high)": "low), 0 * high)"}, "not the gradient of that batch's loss"),
            ({"torch.float16": "torch.bfloat16"}, "ran in bf16"),
            ({"torch.float16": "enabled=False"}, "ran in fp32"),
            ({"scaler.step(optimizer)": "scaler.unscale_(optimizer); optimizer.step()"}, "Skip it"),
        ],
    ),
    "guard": Answers(
        Told("no buffer is put back"),
        [
            """
def guarded(model, step):
    saved = copy.deepcopy(dict(model.named_buffers()))
    loss = step()
    if any(b.isnan().any() or b.isinf().any() for b in model.buffers()):
        model.load_state_dict(saved, strict=False)
    return loss
""",
            """
def guarded(model, step):
    saved = [(m, n, b.clone()) for m in model.modules() for n, b in m.named_buffers(recurse=False)]
    step()
    if not all(torch.isfinite(getattr(m, n)).all() for m, n, _ in saved):
        for module, name, old in saved:
            setattr(module, name, old)
""",
        ],
        [
            ({"isfinite().all()": "isfinite().any()"}, "no buffer is put back"),
            ({"not all(": "not any("}, "no buffer is put back"),
            ({"buffer.clone()": "buffer"}, "no buffer is put back"),
            ({"buffer.isfinite().all()": "not buffer.isnan().any()"}, "running_var inf"),
            ({"buffer.copy_": "if not buffer.isfinite().all(): buffer.copy_"}, "not as they were"),
            ({"buffer.copy_": "if buffer.ndim: buffer.copy_"}, "num_batches_tracked"),
            ({"buffer.copy_(old)": "buffer.nan_to_num_()"}, "not as they were"),
            (
                "def guarded(model, step):\n"
                "    saved = copy.deepcopy(model.state_dict())\n    step()\n"
                "    if not all(b.isfinite().all() for b in model.buffers()):\n"
                "        model.load_state_dict(saved)",
                "The weights are not as step() left them",
            ),
            ({"if not all(": "if all("}, "After a good step"),
            ({"    step()": "    model.eval(); step()"}, "in eval mode"),
            (
                {
                    "    step()\n": "    loss = step()\n",
                    "all(buffer.isfinite().all() for buffer in model.buffers())": "loss.isfinite()",
                },
                "a step with a finite loss",
            ),
        ],
    ),
    "repair": Answers(
        Told("contain inf or NaN", "these are the old ones"),
        [
            "def repair(model, batches):\n    torch.optim.swa_utils.update_bn(batches, model)",
            "def repair(model, batches):\n"
            "    torch.optim.swa_utils.update_bn([torch.cat(batches)], model)",
            {
                "reset_running_stats()": "running_mean.zero_(); layer.running_var.zero_()",
                "for images in batches:": "for n, images in enumerate(batches, 1):\n"
                "            for layer in layers: layer.momentum = 1 / n",
                "model.train(was_training)": "model.eval()",
            },
        ],
        [
            ({"    model.train(was_training)": ""}, "left in train mode"),
            ({"model.train(was_training)": "model.training = False"}, "left in train mode"),
            ({"    model.train()\n": ""}, "off by", "never measured"),
            ({"layer.momentum = None": "pass"}, "off by", "keep their momentum"),
            ({"layer.momentum = None": "layer.momentum = 1"}, "off by", "only the last batch"),
            ({"layer.momentum = None": "layer.momentum = 0.5"}, "off by"),
            ({"in batches:": "in batches[:4]:"}, "off by"),
            ({"model(images)": "model(images / 0)"}, "contain inf or NaN"),
            ({"layer.momentum = momentum": "layer.momentum = 0.1"}, "is now [0.1, 0.1, 0.1]"),
            ({"reset_running_stats": "reset_parameters"}, "bn.weight has changed"),
            (
                {"reset_running_stats()": "running_mean.zero_(); layer.running_var.fill_(1)"},
                "off by",
                "num_batches_tracked",
            ),
        ],
    ),
    "bounded": Answers(
        Told("should not depend on their size"),
        [
            """
def bounded(features, labels):
    x = features.flatten(1)
    d = 2 - 2 * F.cosine_similarity(x[:, None], x[None], dim=-1)
    same = labels[:, None] == labels
    loss, pairs = 0, torch.ones_like(same).triu(1)
    for values, mask in ((d, same & pairs), ((1 - d).relu(), ~same & pairs)):
        if mask.any():
            loss = loss + values[mask].mean()
    return loss
""",
            """
def bounded(features, labels):
    x = features.view(len(features), -1)
    d = F.pdist(x / (x.norm(dim=1, keepdim=True) + 1e-6)) ** 2
    same = F.pdist(labels[:, None].float()) == 0
    return d[same].mean().nan_to_num() + (1 - d[~same]).relu().sum() / ((~same).sum() + 1e-8)
""",
        ],
        [
            ({"pull.sum() / max(len(pull), 1)": "pull.mean()"}, "No two of these labels are equal"),
            ({"push.sum() / max(len(push), 1)": "push.mean()"}, "No two of these labels differ"),
            ({"max(len(pull), 1)": "(len(pull) + 1)"}, "and should be"),
            ({"(features.flatten(1))": "(features).flatten(1)"}, "should be", "along the channels"),
            ({"F.normalize(features.flatten(1))": "features.flatten(1) / features.norm()"}, "size"),
            (
                {
                    "F.normalize(features.flatten(1))": "(x := features.flatten(1))"
                    " / x.norm(dim=1, keepdim=True).detach()"
                },
                "Its gradient is off",
                "detached",
            ),
        ],
    ),
    "extra_weight": Answers(
        Told("times as large", "values of the losses"),
        [
            """
def extra_weight(main, extra, weights):
    norms = []
    for loss in (main, extra):
        loss.backward(inputs=weights, retain_graph=True)
        norms.append(sum(p.grad.square().sum() for p in weights).sqrt())
        for p in weights:
            p.grad = None
    return norms[0] / norms[1] / 10
""",
            {
                "torch.cat([g.flatten() for g in gradients]).norm().item()": (
                    "nn.utils.get_total_norm(gradients) + 1e-8"
                )
            },
        ],
        [
            (
                {"(main) / gradient_norm(extra)": "(extra) / gradient_norm(main)"},
                "times as large",
                "upside down",
            ),
            ({"0.1 * ": ""}, "is 1 times as large", "0.1 is left out"),
            ({"0.1 * ": "10 * "}, "is 10 times as large", "divide by 0.1"),
            ({".norm()": ".square().sum()"}, "times as large", "squared norms"),
            ({".norm()": ".abs().max()"}, "times as large"),
            ({"gradients = ": "loss.backward(retain_graph=True); gradients = "}, "weight.grad"),
            ({"retain_graph": "create_graph", ".item()": ""}, "a gradient of its own"),
            ({"retain_graph=True": "retain_graph=loss is main"}, "now fails", "has been freed"),
        ],
    ),
    "masked_mean": Answers(
        Told("256 labelled pixels and rank 1 has 5", "the mean of its own pixels"),
        [
            """
def masked_mean(losses, mask):
    counts = [None, None]
    dist.all_gather_object(counts, int(mask.sum()))
    return (losses * mask).sum() / max(sum(counts) / 2, 0.5)
""",
            """
def masked_mean(losses, mask):
    count = torch.tensor([float(mask.sum())], device=losses.device)
    dist.all_reduce(count, op=dist.ReduceOp.SUM)
    losses *= mask
    return losses.sum() / (count + 1e-8) * dist.get_world_size()
""",
        ],
        [
            ({" * dist.get_world_size()": ""}, "off by 50%", "the number of ranks"),
            ({"dist.get_world_size()": "3"}, "off by 50%"),
            ({".clamp(min=1)": ""}, "rank 1 has 0, the loss of rank 0 is nan"),
            ({".clamp(min=1)": ".add(1)"}, "off by"),
            ({"    return": "    if not count: return torch.zeros(())\n    return"}, "no gradient"),
            (
                {"    count = ": "    if not mask.any(): return losses.sum() * 0\n    count = "},
                "it hangs: no answer from rank 0",
            ),
            ({"dist.all_reduce(count)": "dist.all_reduce(total)"}, "raised NameError"),
        ],
    ),
    "pool": Answers(
        Told("the variance should be 3.75", "spread of their means"),
        [
            """
def pool(counts, means, variances):
    n, m, v = counts.double(), means.double(), variances.double()
    mean = n @ m / n.sum()
    return mean.float(), (n @ (v + m * m) / n.sum() - mean * mean).float()
""",
            """
def pool(counts, means, variances):
    n, mean, squares = 0, 0, 0
    for k, m, v in zip(counts, means, variances):
        delta, n = m - mean, n + k
        mean = mean + delta * (k / n)
        squares = squares + k * v + delta**2 * k * (n - k) / n
    return [mean, squares / n]
""",
        ],
        [
            ({"** 2)).sum()": "** 2)).sum() / (1 - 1 / counts.sum())"}, "Yours is 3.78", "n - 1"),
            ({"counts / counts.sum()": "1 / len(counts)"}, "[256, 5]", "every rank counts"),
            ({"** 2)).sum()": "** 2 / 2)).sum()"}, "the variance should be"),
            ({"(means - mean) ** 2)).sum()": "means**2)).sum() - mean**2"}, "20,000", "in fp32"),
            ({"    mean = ": "    means = means.clamp(max=99)\n    mean = "}, "20,000"),
        ],
    ),
    "rms_norm": Answers(
        Told("about 500", "squares are computed in fp16"),
        [
            "def rms_norm(x):\n    return F.rms_norm(x.double(), x.shape[-1:], eps=1e-8).half()",
            "def rms_norm(x):\n"
            "    return (x * torch.rsqrt(x.float().pow(2).mean(-1)[..., None] + 1e-8)).half()",
        ],
        [
            ({".to(x.dtype)": ""}, "should be fp16"),
            ({"1e-8": "1e-6"}, "about 0.001"),
            ({" + 1e-8).sqrt())": ").sqrt().add(1e-8))"}, "about 0.001"),
            ({"(wide * wide)": "(x * x).float()"}, "about 500", "squares are computed in fp16"),
            ({"x.float()": "x.float().clamp(-255, 255)"}, "about 500"),
            ({".sqrt()": ".sqrt().detach()"}, "the gradient is off"),
        ],
    ),
    "entropy": Answers(
        Told("the entropy contains inf or NaN", "0 × -inf"),
        [
            "def entropy(logits):\n"
            "    p = logits.softmax(-1)\n    return -(p * p.clamp(min=1e-12).log()).sum(-1)",
            "def entropy(logits):\n"
            "    return torch.distributions.Categorical(logits=logits.float()).entropy()",
            "def entropy(logits):\n    log_p = logits.clamp_(min=-1e4).log_softmax(-1)\n"
            "    return -(log_p.exp() * log_p).sum(-1).half()",
        ],
        [
            (
                "def entropy(logits):\n    p = logits.softmax(-1)\n"
                "    return -torch.where(p > 0, p * p.log(), 0).sum(-1)",
                "Its gradient contains inf or NaN",
                "replaced afterwards",
            ),
            (
                "def entropy(logits):\n"
                "    p = logits.softmax(-1)\n    return -(p * (p + 0.01).log()).sum(-1)",
                "With ordinary logits, the entropy is off",
            ),
            (
                "def entropy(logits):\n    p = logits.softmax(-1)\n"
                "    return -(p * p.masked_fill(logits.isinf(), 1).log()).sum(-1)",
                "one logit of 200",
            ),
            (
                "def entropy(logits):\n"
                "    p = logits.softmax(-1)\n    return -(p * (p + 1e-4).log()).sum(-1)",
                "With 50,257 choices, the entropy is off",
            ),
            ({"= logits.": "= logits.float().clamp(min=-100)."}, "logits near -4,000"),
            ({"= logits.": "= logits.clamp(max=1000)."}, "logits near 4,000"),
            ({"log_p.exp()": "log_p.exp().detach()"}, "Its gradient is off"),
            ({".sum(-1)": ".sum(-1).log().log()"}, "With ordinary logits"),
        ],
    ),
}
