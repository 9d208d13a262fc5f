import pytest
import torch

from ampteach import bundled
from ampteach.training.tasks import data


def test_fits_its_budget_and_every_file_is_credited():
    folder = bundled.folder("data")
    assert sum(path.stat().st_size for path in folder.glob("*.*")) < 8_000_000
    credits = (folder / "README.md").read_text(encoding="utf-8")
    assert all(path.name in credits for path in folder.glob("*.npz"))


@pytest.mark.parametrize("batches", [data.fashion_batches, data.photo_batches])
def test_batches_depend_on_the_seed_alone(batches):
    first = batches(2, seed=1)[0][0]
    assert 0 <= first.min() < first.max() <= 1
    assert torch.equal(batches(5, seed=1)[0][0], first)
    assert not torch.equal(batches(2, seed=2)[0][0], first)
    first.fill_(9)  # a reader's edit must not reach the cache
    assert batches(2, seed=1)[0][0].max() <= 1


@pytest.mark.parametrize("keep", [None, 0, 100, 50_000])
def test_missing_or_damaged_data(tmp_path, monkeypatch, keep):
    whole = (bundled.folder("data") / "photos.npz").read_bytes()
    if keep is not None:
        (tmp_path / "photos.npz").write_bytes(whole[:keep])
    monkeypatch.setattr(bundled, "folder", lambda name: tmp_path)
    with pytest.raises(ValueError, match="is missing" if keep is None else "is damaged"):
        data.load("photos")
