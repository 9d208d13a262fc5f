import copy
import inspect
import pickle
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from ampteach import emulate_cuda
from ampteach.fixes import cast_except, fp32_island
from ampteach.training.distributed.ranks import on_ranks

Pair = namedtuple("Pair", "value index")


@dataclass(frozen=True)
class Box:
    value: torch.Tensor


class Echo(nn.Module):
    def forward(self, *args, **kwargs):
        return args, kwargs


def test_runs_in_fp32_and_keeps_its_keys(net):
    model, images = net
    keys, first = list(model.state_dict()), next(model.eval().children())
    expected = first(images.half().float())
    fp32_island(first)
    with emulate_cuda(), torch.autocast("cpu", torch.float16):
        assert torch.equal(first(images.half()), expected)
        assert model(images).dtype == torch.float16
    assert list(model.state_dict()) == keys


def test_casts_nested_inputs_and_leaves_the_callers_alone():
    x, index, log = torch.ones(1).half(), torch.tensor([1]), []
    given = [{"pair": Pair(x, index)}, Box(x.bfloat16())]
    (nested, same), kwargs = fp32_island(Echo())(given, log, forward=(x, x.double(), "text"))
    assert nested[0]["pair"].value.dtype == nested[1].value.dtype == torch.float32
    assert nested[0]["pair"].index is index and same is log
    assert [t.dtype for t in kwargs["forward"][:2]] == [torch.float32, torch.float64]
    assert given[0]["pair"].value is x


def test_gradients_flow_through_it():
    model = nn.Sequential(nn.Linear(2, 2), fp32_island(nn.Linear(2, 1)))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.ones(1, 2)).sum()
    loss.backward()
    assert model[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_weights(clone):
    twin = clone(fp32_island(nn.Linear(1, 1, bias=False)))
    nn.init.constant_(twin.weight, 3)
    assert twin(torch.ones(1).half()).item() == 3


def test_autocast_is_back_after_an_error():
    with torch.autocast("cpu", torch.float16):
        with pytest.raises(RuntimeError):
            fp32_island(nn.Linear(2, 2))(torch.ones(3))
        assert torch.is_autocast_enabled("cpu")


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


def loud_network():
    """Its branch gives values beyond fp16, which the norm after it brings back."""
    branch = nn.Linear(8, 8)
    branch.weight.data *= 1e5
    return nn.Sequential(nn.Linear(8, 8), Residual(branch), nn.LayerNorm(8), nn.Linear(8, 2))


@pytest.mark.parametrize("autocast", [False, True])
def test_in_a_half_model_its_result_stays_wide_until_the_next_layer(autocast):
    exact, x = loud_network(), 5 * torch.randn(16, 8)
    model = copy.deepcopy(exact).half()
    assert not model(x.half()).isfinite().all()
    fp32_island(model[1].branch)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        output = model(x.half())
    assert type(output) is torch.Tensor and output.dtype == torch.float16
    torch.testing.assert_close(output.float(), exact(x), atol=0.01, rtol=0.01)
    output.float().sum().backward()
    assert all(p.dtype == p.grad.dtype == torch.float16 for p in model.parameters())
    assert model[0].weight.grad.abs().sum() > 0


def test_a_tied_weight_stays_tied_and_16_bit():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False)).half()
    model[2].weight = model[0].weight
    fp32_island(model[2])
    with pytest.raises(RuntimeError):
        model[2](torch.ones(3))
    output = model(torch.arange(5))
    assert output.dtype == torch.float32 and model[2].weight is model[0].weight
    assert model[0].weight.dtype == torch.float16
    assert type(pickle.loads(pickle.dumps(output.detach()))) is torch.Tensor


def test_an_island_without_weights_or_with_statistics_in_a_half_model():
    model = nn.Sequential(
        *(nn.Conv1d(2, 2, 1), nn.Softmax(-1), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)),
        *(nn.Flatten(), nn.Linear(6, 1)),
    ).bfloat16()
    fp32_island(model[1]), fp32_island(model[3])
    assert model(torch.randn(4, 2, 3).bfloat16()).dtype == torch.bfloat16
    assert model[3].running_mean.dtype == torch.float32 and model[3].running_mean.any()


def test_it_keeps_the_signature_by_which_generate_passes_positions():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, pad_token_id=0, **sizes)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[0, 0, 0, 5, 6]])
    options = {"attention_mask": tokens != 0, "output_logits": True, "max_new_tokens": 2}
    before = model.generate(tokens, return_dict_in_generate=True, **options).logits
    signature = inspect.signature(model.forward)
    after = fp32_island(model).generate(tokens, return_dict_in_generate=True, **options).logits
    assert inspect.signature(model.forward) == signature
    torch.testing.assert_close(after, before)


def test_it_holds_where_torch_has_a_fused_path_for_inference():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).half().eval()
    x = torch.randn(1, 3, 8).half() * 600
    with torch.no_grad():
        assert not layer(x).isfinite().all()
        fp32_island(layer.self_attn)
        assert layer(x).isfinite().all()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_an_encoder_that_makes_nested_tensors_works_in_fp32_and_is_refused_in_16_bits():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    expected = encoder.eval()(x, src_key_padding_mask=padding)
    fp32_island(encoder.layers[1].self_attn)
    torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), expected)
    with pytest.raises(ValueError, match="enable_nested_tensor=False"):
        encoder.half()(x.half(), src_key_padding_mask=padding)


def test_each_member_of_a_container_becomes_an_island():
    layers = nn.ModuleList([nn.Linear(2, 2), nn.ModuleDict({"a": nn.Linear(2, 2)})])
    assert fp32_island(layers) is layers
    with torch.autocast("cpu"):
        assert {layer(torch.ones(2)).dtype for layer in (layers[0], layers[1].a)} == {torch.float}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.ParameterList([torch.ones(1)]), "has no forward"),
        (nn.ModuleList, "has no forward"),
        (lambda: nn.MultiheadAttention(4, 1).out_proj, "without calling it"),
        (lambda: torch.jit.script(nn.Linear(1, 1)), "scripted"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_module_that_is_never_called_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        fp32_island(make())


def test_a_replica_is_refused_since_it_would_use_the_originals_weights():
    with pytest.raises(ValueError, match="DataParallel"):
        copy.copy(fp32_island(nn.Linear(1, 1)))(torch.ones(1))


def test_a_direct_call_of_forward_and_a_second_application():
    layer = fp32_island(fp32_island(nn.Linear(2, 2)))
    with torch.autocast("cpu"):
        assert layer.forward(torch.ones(2)).dtype == torch.float32
    assert len(layer._forward_pre_hooks) == 1


def test_a_forward_that_another_library_has_set_is_kept():
    layer = nn.Linear(1, 1)
    layer.forward = lambda x: x * x
    assert fp32_island(layer)(torch.tensor([320.0]).half()).item() == 102_400


class Caching(nn.Module):
    def forward(self, x, cache, entries, log):
        cache[1].copy_(x)
        entries["new"] = entries.pop("old")
        log.append(x.sum())
        return x


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_what_it_writes_to_its_inputs_reaches_the_caller(mode):
    with mode():
        x, cache = torch.ones(2).half(), torch.zeros(2, 2).half()
        entries, log = {"old": x}, [x]
        fp32_island(Caching())(x, cache, entries, log=log)
    assert cache.tolist() == [[0, 0], [1, 1]]
    assert list(entries) == ["new"] and entries["new"] is x and log[0] is x and log[1] == 2


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: (x @ self.weight).tanh(), x, use_reentrant=False)


def test_a_function_that_it_checkpoints_is_recomputed_in_fp32():
    layer, x = Checkpointed(4, 4, bias=False).bfloat16(), torch.randn(2, 4).bfloat16()
    (exact := copy.deepcopy(layer).float())(x.float()).sum().backward()
    fp32_island(layer)(x).sum().backward()
    assert torch.equal(layer.weight.grad, exact.weight.grad.bfloat16())


def test_it_survives_the_conversion_to_sync_batchnorm():
    model = nn.Sequential(nn.BatchNorm1d(2))
    fp32_island(model[0])
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(model)[0].eval()
    assert isinstance(layer, nn.SyncBatchNorm)
    assert layer(torch.ones(3, 2).bfloat16()).dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_it_trains_its_own_weights_even_if_it_came_after_the_first_call(backend):
    torch.compiler.reset()
    model = loud_network().half()
    compiled, x = torch.compile(model, backend=backend, fullgraph=True), torch.randn(16, 8) * 5
    weight = model[1].branch.weight
    assert not compiled(x.half()).isfinite().all()
    fp32_island(model[1].branch)
    (output := compiled(x.half())).float().square().sum().backward()
    torch.testing.assert_close(output, model(x.half()), atol=0.01, rtol=0.01)
    assert model[1].branch.weight is weight and weight.grad.isfinite().all()


class Breaking(nn.Linear):
    def forward(self, x):
        y = super().forward(x * x).half()
        torch._dynamo.graph_break()
        return (y * y).half().sqrt().sqrt()


@pytest.mark.slow
def test_a_graph_may_break_inside_it_and_start_at_its_result():
    torch.compiler.reset()
    model, x = nn.Sequential(Breaking(2, 2), nn.Linear(2, 2)).half(), torch.full((2,), 320.0).half()
    fp32_island(model[0])
    expected = model(x)
    for part in model:
        part.compile(backend="aot_eager")
    assert expected.isfinite().all() and torch.equal(model(x), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "name",
    ["embed_tokens", "rotary_emb", "layers.0", "layers.0.self_attn", "layers.0.self_attn.k_proj"],
)
def test_a_16_bit_llama_generates_with_an_island_and_a_cache(name, cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).half().eval(), torch.tensor([[3, 5, 6]])
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 3}
    options |= {"max_new_tokens": 3, "cache_implementation": cache, "pad_token_id": 0}
    before = copy.deepcopy(model).generate(tokens, **options).logits
    kept = cast_except(copy.deepcopy(model), torch.float16, f"model.{name}")
    fp32_island(model.model.get_submodule(name))
    for fixed in (model, kept):
        try:
            after = fixed.generate(tokens, **options).logits
        except RuntimeError as error:
            # Llama builds its rotary tables, or this cache, with the dtype of the island's result.
            feeds_cache = cache == "static" and name.endswith(("k_proj", "rotary_emb"))
            assert fixed is model and (feeds_cache or name == "embed_tokens")
            assert "same dtype" in str(error)
        else:
            torch.testing.assert_close(after, before, atol=0.002, rtol=0.01)


@pytest.mark.slow
def test_fsdps_policy_does_not_narrow_what_passes_between_units_inside_it():
    def under_fsdps_policy(rank, device):
        first, second = nn.Linear(1, 2, bias=False), nn.Linear(2, 2, bias=False)
        first.weight.data.fill_(300), second.weight.data.fill_(2**-10)
        model = nn.Sequential(fp32_island(nn.Sequential(first, second)), nn.Linear(2, 1))
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for part in (first, second, model):
            fully_shard(
                part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32)
            )
        (output := model(torch.full((1, 1), 300.0))).sum().backward()  # 90,000 between the two
        return output.detach(), [weight.grad.full_tensor() for weight in first.parameters()]

    output, gradients = on_ranks(under_fsdps_policy, device=torch.device("cpu"), timeout=120)[0]
    assert output.dtype == torch.float16 and output.isfinite().all()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
