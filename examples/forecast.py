"""Learn a daily cycle from six weeks of hourly readings. It fails in bf16, and nothing is NaN.

The README shows what `ampteach bisect` makes of this script, so the fault is left in.
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
hours = torch.arange(6 * 7 * 24.0, device="cuda")[:, None]
readings = torch.sin(2 * torch.pi * (hours - 9) / 24)
frequencies = 2 * torch.pi / torch.tensor([[12.0, 24.0, 168.0]], device="cuda")

model = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(60):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        angles = hours @ frequencies
        features = torch.cat([angles.sin(), angles.cos()], dim=1)
        loss = F.mse_loss(model(features), readings)
    loss.backward()
    optimizer.step()

assert loss < 0.005, "the loss stays too high"
