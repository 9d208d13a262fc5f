"""The small decoder of lessons 08 to 11. The lessons show this file to the reader."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, HEADS = 32, 64, 4
HEAD_SIZE = WIDTH // HEADS


class RMSNorm(nn.Module):
    """Divides each vector by its root mean square, in fp32, and multiplies by a learned gain."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        unit = wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (self.gain * unit).to(x.dtype)


def frequencies(device: torch.device) -> Tensor:
    """How far each pair of a head's entries rotates from one position to the next, in radians."""
    return 10000 ** -(torch.arange(0, HEAD_SIZE, 2, device=device) / HEAD_SIZE)


class Rotary(nn.Module):
    """The cosine and sine of the angles by which each position rotates its query and key."""

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        # Elementwise, not a matmul: autocast and TF32 would round a matmul's positions.
        angles = positions.float()[:, None] * frequencies(positions.device)
        return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class FusedAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    """Attention, then an MLP. Each adds its output to the residual stream, x."""

    def __init__(self, qk_norm: bool) -> None:
        super().__init__()
        self.norm1 = RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.q_norm = RMSNorm(HEAD_SIZE) if qk_norm else nn.Identity()
        self.k_norm = RMSNorm(HEAD_SIZE) if qk_norm else nn.Identity()
        self.attention: nn.Module = FusedAttention()
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm2 = RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, HEAD_SIZE))
        q, k, v = heads.permute(2, 0, 3, 1, 4)  # each is batch × head × position × HEAD_SIZE
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        x = x + self.out(self.attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Decoder(nn.Module):
    """Takes tokens, batch × position. Returns, for each, a logit for every possible token."""

    def __init__(self, qk_norm: bool = False) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary: nn.Module = Rotary()
        self.block = Block(qk_norm)  # a real model stacks dozens
        self.norm = RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.05)

    def forward(self, tokens: Tensor, first_position: int = 0) -> Tensor:
        positions = first_position + torch.arange(tokens.shape[1], device=tokens.device)
        x = self.block(self.embed(tokens), *self.rotary(positions))
        return self.head(self.norm(x)).float()
