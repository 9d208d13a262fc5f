import argparse
import sys

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from ampteach.training.networks import architectures


def trunk(source):
    return architectures.conv_bn_head(32, source and str(source)).features.trunk


@pytest.fixture(scope="module")
def state():
    return torchvision.models.resnet18().state_dict()


@pytest.mark.parametrize("form", ["plain", "nested", "safetensors", "hub", "torchvision"])
def test_every_weight_arrives(form, state, tmp_path, monkeypatch):
    source = tmp_path / "my weights é.pt"
    if form == "plain":
        torch.save(state, source)
    elif form == "nested":
        torch.save({"state_dict": {f"module.body.{k}": v for k, v in state.items()}}, source)
    elif form == "torchvision":
        source = "torchvision"
        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *a, **k: state)
    else:
        save_file(state, source := tmp_path / "model.safetensors")
    if form == "hub":
        files, source = {"some/resnet": str(source)}, "hf:some/resnet"
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, _: files[name])
    assert all(torch.equal(value, state[key]) for key, value in trunk(source).state_dict().items())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda state: torchvision.models.resnet34().state_dict(), "holds no resnet18"),
        (lambda state: dict(list(state.items())[:-10]), "holds no resnet18"),
        (lambda state: state | {"bn1.bias": torch.zeros(3)}, "holds no resnet18"),
        (lambda state: state | {"bn1.bias": torch.zeros(64) / 0}, "not all finite"),
        (lambda state: [1, 2], "holds no resnet18"),
        (lambda state: torch.nn.Linear(1, 1), "name a state_dict"),  # code is never unpickled
    ],
)
def test_a_wrong_file_is_refused(content, message, state, tmp_path):
    torch.save(content(state), tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message) as error:
        trunk(tmp_path / "w.pt")
    assert str(error.value).isprintable()


def test_a_hub_that_cannot_be_reached_is_no_random_net(monkeypatch):
    def offline(*_):
        raise ConnectionError("no route\nto host")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(
        ValueError, match=r"cannot get weights from hf:some/resnet .*no route to host"
    ):
        trunk("hf:some/resnet")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match="pip install huggingface_hub"):
        trunk("hf:some/resnet")


def features_of(name):
    with torch.device("meta"):
        layers = torchvision.models.get_model(name).features
    for layer in layers.to_empty(device="cpu"):
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
            torch.nn.init.normal_(layer.bias, std=0.1)
    return layers


def test_torchvisions_alexnet_fits(tmp_path):
    layers = features_of("alexnet")
    torch.save(layers.state_dict(prefix="features."), tmp_path / "w.pt")
    loaded = architectures.AlexNet(64, str(tmp_path / "w.pt")).net.features
    torch.testing.assert_close(loaded.state_dict(), layers.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("head", ["classifier.0.weight", "pre_logits.fc1.weight"])  # timm's is last
@pytest.mark.parametrize(
    ("name", "ends"), [("vgg16", (3, 8, 15, 22, 29)), ("vgg19", (3, 8, 17, 26, 35))]
)
def test_either_vgg_gives_torchvisions_features(name, ends, head, tmp_path):
    layers, path = features_of(name), tmp_path / "w.safetensors"
    save_file({**layers.state_dict(prefix="features."), head: torch.ones(4, 4)}, path)
    vgg, images = architectures.VGGFeatures(str(path)), torch.rand(1, 3, 16, 16)
    torch.testing.assert_close(vgg(images), [layers[:end](vgg.input(images)) for end in ends])
    assert not any(weight.requires_grad for weight in vgg.parameters())


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["vgg11"], "holds no vgg19 or vgg16"),
        (["vgg16_bn"], "holds no vgg19 or vgg16"),
        (["vgg16", "vgg19"], "under 'vgg19' and 'vgg16'"),
    ],
)
def test_another_vgg_or_two_are_refused(names, message, tmp_path):
    torch.save({name: features_of(name).state_dict() for name in names}, tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message):
        architectures.VGGFeatures(str(tmp_path / "w.pt"))


@pytest.mark.parametrize("key", ["model_state_dict", "model", "net", "generator"])
def test_a_training_checkpoint_loads(key, state, tmp_path):
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    checkpoint = {"epoch": 1, key: state, "optimizer": optimizer, "args": argparse.Namespace(lr=1)}
    torch.save(checkpoint, tmp_path / "w.pt")
    assert torch.equal(trunk(tmp_path / "w.pt").state_dict()["conv1.weight"], state["conv1.weight"])


def test_two_different_models_in_one_file_are_named(state, tmp_path):
    other = state | {"bn1.bias": torch.ones(64)}
    torch.save({"student": state, "teacher": other}, tmp_path / "w.pt")
    with pytest.raises(ValueError, match="under 'student' and 'teacher'"):
        trunk(tmp_path / "w.pt")
