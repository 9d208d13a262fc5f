"""The ways to run a model. A cell is one architecture in one of them."""

import copy
import io
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from support.matrix.models import Architecture

ON_ONE_RANK = (
    *("eager", "fullgraph", "checkpointing", "reentrant", "inference"),
    *("deepcopy", "pickle", "state_dict"),
)
ON_TWO_RANKS = ("ddp", "fsdp2")


@dataclass(frozen=True)
class Cell:
    architecture: Architecture
    setting: str
    own_units: tuple[str, ...] = ()  # modules inside a block that FSDP2 shards by themselves

    @property
    def trains(self):
        return self.setting != "inference"

    @property
    def ranks(self):
        return range(2 if self.setting in ON_TWO_RANKS else 1)

    @property
    def rank(self):
        return dist.get_rank() if self.setting in ON_TWO_RANKS else 0

    def grad_mode(self):
        return torch.inference_mode(not self.trains)

    def plain(self):
        """The fp32 model, as a reference."""
        return self.architecture.build().train(self.trains)

    def build(self, fix=lambda model: None):
        """The model with `fix` applied and this setting's changes made, and what to call."""
        fix(model := self.plain())
        match self.setting:
            case "fullgraph":
                return model, torch.compile(model, fullgraph=True, backend="aot_eager")
            case "checkpointing" | "reentrant":
                self.architecture.checkpoint(model, reentrant=self.setting == "reentrant")
            case "deepcopy":
                original, model = model, copy.deepcopy(model)
                for weight in original.parameters():
                    weight.data.fill_(torch.nan)  # the copy must not use them
            case "pickle":
                model = torch.load(_saved(model), weights_only=False)
            case "state_dict":
                weights = torch.load(_saved(model.state_dict()))
                fix(model := self.architecture.build(seed=1))
                model.load_state_dict(weights)
            case "ddp":
                return model, nn.parallel.DistributedDataParallel(model)
            case "fsdp2":
                mesh = dist.init_device_mesh("cpu", (2,))
                for name in (*self.own_units, *self.architecture.blocks, ""):
                    fully_shard(model.get_submodule(name), mesh=mesh)
        return model, model

    def logits(self, model, rank=None, dtype=None):
        batch = self.architecture.batch(self.rank if rank is None else rank)
        if dtype and batch.is_floating_point():
            batch = batch.to(dtype)
        return self.architecture.logits(model, batch)


def _saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())
