"""Tiny Llama, T5 and ResNet, each with one part that goes wrong unless it runs in fp32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint


class NeedsFp32(nn.Module):
    """An activation that bf16 turns to noise. A narrowed input would show, and so would a cast."""

    offset = 200

    def forward(self, x):
        return torch.tanh(((x + self.offset).to(x.dtype) - self.offset) * 2)


def llama():
    config = transformers.LlamaConfig(
        **{"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2},
        **{"num_attention_heads": 2, "initializer_range": 0.15, "tie_word_embeddings": True},
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].mlp.act_fn = NeedsFp32()
    return model


def t5():
    config = transformers.T5Config(
        **{"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1},
        **{"num_heads": 2, "dropout_rate": 0, "use_cache": False, "dense_act_fn": "gelu"},
        feed_forward_proj="gelu",
    )
    model = transformers.T5ForConditionalGeneration(config)
    model.encoder.block[0].layer[1].DenseReluDense.act = NeedsFp32()
    return model


def resnet():
    config = transformers.ResNetConfig(
        **{"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
        **{"hidden_act": "gelu", "num_labels": 32},
    )
    model = transformers.ResNetForImageClassification(config)
    # Rounding can flip a maximum or a ReLU, and in so small a model one flip swamps the error.
    model.resnet.embedder.pooler = nn.AvgPool2d(2)
    for part in list(model.modules()):
        if isinstance(getattr(part, "activation", None), nn.ReLU):
            part.activation = nn.GELU()
    model.resnet.encoder.stages[0].layers[0].layer[0].activation = NeedsFp32()
    return model


def tokens(generator):
    return torch.randint(32, (4, 6), generator=generator)


def images(generator):
    return torch.randn(8, 3, 16, 16, generator=generator)


@dataclass(frozen=True)
class Architecture:
    make: Callable
    inputs: Callable
    blocks: tuple[str, ...]  # what is checkpointed, and sharded
    inner: str  # a part of one block, which holds the fragile activation
    outer: str  # a part that holds that block

    def build(self, seed=0):
        torch.manual_seed(seed)
        return self.make().train()

    def batch(self, seed=0):
        return self.inputs(torch.Generator().manual_seed(seed))

    def logits(self, model, batch):
        if self.make is t5:
            return model(input_ids=batch, decoder_input_ids=batch).logits
        return model(batch).logits

    def checkpoint(self, model, reentrant):
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        else:
            for block in map(model.get_submodule, self.blocks):
                block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)


ARCHITECTURES = {
    "llama": Architecture(
        llama, tokens, ("model.layers.0", "model.layers.1"), "model.layers.0.mlp", "model"
    ),
    "t5": Architecture(
        t5,
        tokens,
        ("encoder.block.0", "decoder.block.0"),
        "encoder.block.0.layer.1.DenseReluDense",
        "encoder",
    ),
    "resnet": Architecture(
        resnet,
        images,
        ("resnet.encoder.stages.0", "resnet.encoder.stages.1"),
        "resnet.encoder.stages.0.layers.0.layer",
        "resnet.encoder",
    ),
}
