"""Real writes, by relative and absolute paths, must leave the reader's files as they were."""

import contextlib
import functools
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.isolated import LARGE, execute, execute_guarded, make, state

from ampteach.diagnose.bisect.isolation import landlock, processes
from ampteach.diagnose.bisect.isolation import scratch as limits
from ampteach.diagnose.bisect.isolation.guard import guarded, out_of_reach, refusal_by_kernel
from ampteach.diagnose.bisect.isolation.processes import in_child
from ampteach.diagnose.bisect.isolation.scratch import Scratch
from ampteach.errors import UsageError

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="needs Landlock")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_FOLDER", 10)
    root = tmp_path / "home"
    make(root, {"data/shared.txt": "shared", "disk/old.pt": "old"})
    files = {"train.py": "", "small.pt": "small", "last.pt": LARGE, "out/log.txt": "log"}
    files |= {f"images/cats/{index}.txt": "cat" for index in range(12)}
    make(root / "project", files | {".git/HEAD": "main", "env/pyvenv.cfg": "", "env/a.py": ""})
    (root / "project/mounted").symlink_to(root / "disk")
    (root / "project/latest.pt").symlink_to("last.pt")
    (root / "project/back").symlink_to(root / "project/out")
    return root


@pytest.fixture
def scratch(home):
    before = state(home)
    with Scratch(home / "project") as area:
        yield area
    assert state(home) == before
    assert not area.area.exists()


def run_child(scratch, source, **names):
    output = scratch.area / "output"
    ended = in_child(functools.partial(execute_guarded, scratch, source, **names), output, 300)
    return ended.code, output.read_text()


IMPORTS = "import logging, os, pathlib, shutil, sqlite3, torch\n"
WRITES = {
    "open": "open(path, 'w').close()",
    "append": "with open(path, 'a') as file: file.write('more')",
    "update": "with open(path, 'r+b') as file: file.write(b'new')",
    "bytes": "open(os.fsencode(path), 'w').close()",
    "pathlib": "pathlib.Path(path).write_text('new')",
    "resolved": "pathlib.Path(path).resolve().write_text('new')",
    "touch": "pathlib.Path(path).touch()",
    "copy": "shutil.copy('train.py', path)",
    "move": "shutil.move(path, 'moved'); open('moved', 'w').close()",
    "replace": "os.replace('train.py', path)",
    "remove": "os.remove(path)",
    "truncate": "os.truncate(path, 0)",
    "chmod": "os.chmod(path, 0o400)",
    "hard link": "os.link(path, 'twin'); open('twin', 'w').close()",
    "torch.save": "torch.save([1], path); assert torch.load(path) == [1]",
    "torch.jit.save": "torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), path)",
    "safetensors": "import safetensors.torch as s; s.save_file({'a': torch.ones(1)}, path)",
    "numpy": "import numpy; numpy.savetxt(path, [1]); numpy.save(path, [1])",
    "logging": "logging.FileHandler(path, 'w').close()",
    "sqlite": "sqlite3.connect(path + '.db').execute('create table a (b)').connection.close()",
    "mkdir": "os.makedirs(path + '.d/inner')",
    "symlink": "os.symlink('train.py', path + '.link')",
}
PLACES = [
    "small.pt",
    "last.pt",
    "latest.pt",
    "images/cats/3.txt",
    "images/../last.pt",
    "mounted/old.pt",
    "back/log.txt",
    "../data/shared.txt",
]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("writer", WRITES)
def test_a_relative_write_lands_in_the_copy_and_an_absolute_one_is_refused(scratch, writer):
    if writer == "safetensors":
        pytest.importorskip(writer)
    for place in PLACES:
        scratch.renew()
        with guarded(scratch, whole_process=False):
            execute(IMPORTS + WRITES[writer], path=place)
        assert scratch.refusal is None
        scratch.renew()
        assert (scratch.copy / place).read_bytes() == (scratch.folder / place).read_bytes()
        with guarded(scratch, whole_process=False), pytest.raises(PermissionError):
            execute(IMPORTS + WRITES[writer], path=str(scratch.folder / place))
        assert str(scratch.folder.parent) in scratch.refusal


def test_source_and_small_files_are_copied_and_the_rest_is_linked(scratch):
    linked = {path.name for path in scratch.copy.iterdir() if path.is_symlink()}
    assert linked == {"last.pt", "images", ".git", "env", "mounted", "latest.pt", "back"}
    assert (scratch.copy / "../data/shared.txt").read_text() == "shared"
    assert (scratch.copy / "out").stat().st_mtime == (scratch.folder / "out").stat().st_mtime
    assert scratch.original(str(scratch.copy / "a/b.py")) == str(scratch.folder / "a/b.py")
    assert scratch.original("<string>") == "<string>"


def test_much_data_leaves_room_for_deep_source(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COPIED_ENTRIES", 60)
    make(tmp_path, {f"data/train/{kind}/{n}.txt": "" for kind in range(20) for n in range(20)})
    make(tmp_path, {"src/net/__init__.py": "", "src/net/a/b.py": LARGE, "src/net/a/c/d.py": ""})
    with Scratch(tmp_path) as scratch:
        assert (scratch.copy / "data").is_symlink()
        for name in "src/net/a/b.py", "src/net/a/c/d.py":
            assert (scratch.copy / name).resolve() == scratch.copy / name


def test_the_copy_has_a_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "COPIED_BYTES", 250)
    make(tmp_path, {f"{index}.bin": b"x" * 100 for index in range(5)})
    with Scratch(tmp_path) as scratch:
        assert sum(not path.is_symlink() for path in scratch.copy.iterdir()) == 2


def test_no_run_sees_an_earlier_runs_files(scratch):
    before = sorted(os.listdir(scratch.copy))
    with guarded(scratch, whole_process=False):
        make(".", {"new.pt": "", "images/new.pt": "", "../new.pt": "", "locked/a": ""})
        os.chmod("locked", 0o500)
        os.remove("last.pt")
        handle, temporary = tempfile.mkstemp()
        os.close(handle)
    scratch.renew()
    assert sorted(os.listdir(scratch.copy)) == before
    for name in "images/new.pt", "../new.pt", temporary:
        assert not (scratch.copy / name).exists()


def test_a_linked_file_keeps_its_content_and_its_other_names(scratch):
    with guarded(scratch, whole_process=False):
        with open("latest.pt", "ab") as file:
            file.write(b"!")
        assert Path("last.pt").read_bytes() == LARGE + b"!"


def test_a_huge_file_is_replaced_but_never_copied(scratch, monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_COPY", 100)
    with guarded(scratch, whole_process=False):
        with pytest.raises(PermissionError):
            execute("open('last.pt', 'r+b')")
        torch.save(1, "last.pt")
    assert "too large to copy" in scratch.refusal


def test_a_linked_folder_is_deleted_or_moved_only_in_the_copy(scratch):
    with guarded(scratch, whole_process=False):
        execute("import os, shutil; shutil.rmtree('images'); os.rename('env/', 'old')")
        assert not os.path.exists("images")
        assert os.path.exists("old/a.py")
        with pytest.raises(PermissionError):
            execute("import shutil; shutil.rmtree(path)", path=scratch.folder / "out")


@pytest.mark.parametrize(
    "walk",
    [
        lambda: [name for _, _, names in os.walk(".") for name in names],
        lambda: [name for _, _, names in os.walk(".", topdown=False) for name in names],
        lambda: [path.name for path in Path().rglob("*.txt")],
        lambda: [path.name for path in Path().glob("**/*.txt")],
    ],
)
def test_a_walk_finds_the_linked_data(scratch, monkeypatch, walk):
    monkeypatch.chdir(scratch.folder)
    expected = sorted(name for name in walk() if name.endswith(".txt"))
    with guarded(scratch, whole_process=False):
        assert sorted(name for name in walk() if name.endswith(".txt")) == expected
    assert len(expected) >= 13


@pytest.mark.parametrize("name", ["train.py", "env/a.py", "mounted/old.pt", "../data/shared.txt"])
def test_a_patch_is_written_into_the_copy_alone(scratch, name):
    scratch.write(Path(name), b"patched")
    assert (scratch.copy / name).read_text() == "patched"


def test_a_working_folder_may_hold_the_scratch_area(home, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    monkeypatch.setattr(limits, "LONGEST_PATH", 1000)
    with Scratch(home) as scratch:
        assert scratch.area.parent == home
        scratch.renew()
        assert sorted(os.listdir(scratch.copy)) == ["data", "disk", "project"]


def test_the_area_is_removed_after_ctrl_c(home):
    with pytest.raises(KeyboardInterrupt), Scratch(home) as scratch:
        raise KeyboardInterrupt
    assert not scratch.area.exists()


def test_a_missing_working_folder_is_named(tmp_path):
    with pytest.raises(UsageError, match="nowhere does not exist"):
        Scratch(tmp_path / "nowhere")


def test_a_swallowed_refusal_names_the_writer_the_line_and_the_path(scratch):
    path = scratch.folder / "last.pt"
    with guarded(scratch, whole_process=False):
        execute("try:\n  save(1, path)\nexcept Exception: pass", save=torch.save, path=path)
    assert f"torch.save() at train.py:2 tried to write to {path}" in scratch.refusal
    assert f"allow_write=['{path}']" in scratch.refusal


def test_what_changes_nothing_is_not_refused(scratch):
    with guarded(scratch, whole_process=False):
        os.makedirs(scratch.folder / "out", exist_ok=True)
        (scratch.folder / "absent").unlink(missing_ok=True)
        assert (scratch.folder / "small.pt").read_text() == "small"
        Path(os.devnull).write_text("nothing")
        execute("import sqlite3; sqlite3.connect(':memory:').close()")
    assert scratch.refusal is None


def test_a_saver_imported_earlier_is_guarded(scratch):
    save_file = pytest.importorskip("safetensors.torch").save_file
    with guarded(scratch, whole_process=False), pytest.raises(PermissionError):
        save_file({"a": torch.ones(1)}, filename=scratch.folder / "last.pt")


def test_a_saver_imported_later_is_guarded_for_the_run_alone(scratch, tmp_path, monkeypatch):
    module = pytest.importorskip("safetensors.torch")
    monkeypatch.delitem(sys.modules, "safetensors.torch")
    monkeypatch.setattr("safetensors.torch", module)
    with guarded(scratch, whole_process=False):
        from safetensors.torch import save_file

        with pytest.raises(PermissionError):
            save_file({"a": torch.ones(1)}, scratch.folder / "last.pt")
    assert sys.modules["safetensors.torch"].serialize_file is module.serialize_file


def test_all_is_undone_in_a_notebook(scratch, tmp_path, monkeypatch):
    def settings():
        patched = os.path.realpath, os.path.islink, vars(torch._C.PyTorchFileWriter)["__init__"]
        return os.getcwd(), dict(os.environ), tempfile.gettempdir(), [*sys.meta_path], patched

    monkeypatch.syspath_prepend("")
    before = settings()
    with pytest.raises(ZeroDivisionError), guarded(scratch, whole_process=False):
        assert os.environ["WANDB_MODE"] == "disabled"
        execute("import os, train; os.environ['SET_BY_THE_RUN'] = '1'; 1 / 0")
    assert settings() == before
    assert "train" not in sys.modules
    torch.save(1, tmp_path / "after.pt")
    assert torch.load(tmp_path / "after.pt") == 1


def test_a_notebooks_thread_may_write_but_its_pool_may_not(home, tmp_path):
    go = threading.Event()
    history = threading.Thread(target=lambda: go.wait() and (tmp_path / "history").touch())
    history.start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with Scratch(home) as scratch, guarded(scratch, whole_process=False):
            go.set()
            history.join()
            assert scratch.refusal is None
            pool.submit((tmp_path / "result").touch).exception()
            refusal = scratch.refusal
    assert (tmp_path / "history").exists()
    assert str(tmp_path / "result") in refusal


def test_a_late_save_in_a_thread_lands_in_the_copy(scratch, monkeypatch):
    monkeypatch.chdir(scratch.folder)
    with guarded(scratch, whole_process=False):
        threading.Timer(0.3, torch.save, (1, "last.pt")).start()
    assert torch.load(scratch.copy / "last.pt") == 1


def test_caches_are_open_but_not_a_project_or_a_checkpoint_in_them(home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    with Scratch(home / "project") as scratch, guarded(scratch, whole_process=False):
        make(home, {"library/index": "", "torch/hub/index": ""})
        torch.save(1, home / "torch/hub/model.pt")
        with pytest.raises(PermissionError):
            torch.save(1, home / "disk/old.pt")
        with pytest.raises(PermissionError):
            (home / "project/small.pt").unlink()


def test_a_cache_in_the_working_folder_and_an_allowed_path_are_open(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(home / "hf"))
    paths = [home / "hf/hub.txt", tmp_path / "new/a.txt", tmp_path / "one/b.txt"]
    with Scratch(home, allowed=[tmp_path / "new", paths[2]]) as scratch:
        assert run_child(scratch, "for p in paths: p.write_text('ok')", paths=paths) == (0, "")
    assert [path.read_text() for path in paths] == ["ok"] * 3


LOADER = """
    import torch
    def save(batch):
        try:
            torch.save(batch, f"{folder}/{batch[0]}.pt")
        except OSError:
            pass
        return torch.tensor(batch)
    options = dict(num_workers=2, collate_fn=save, multiprocessing_context="fork")
    assert sum(torch.utils.data.DataLoader(range(4), **options)) == 6
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("whole_process", [False, True])
def test_a_loaders_workers_are_guarded(scratch, whole_process):
    for folder in "images/cats", scratch.folder:
        if whole_process:
            assert run_child(scratch, LOADER, folder=folder)[0] == 0
        else:
            with guarded(scratch, whole_process=False):
                execute(LOADER, folder=folder)
        assert (scratch.refusal is None) == (folder == "images/cats")
    assert len(list(scratch.copy.glob("images/cats/*.pt"))) == 4


def test_an_exit_handler_is_guarded(scratch):
    source = "import atexit; atexit.register(path.unlink)"
    run_child(scratch, source, path=scratch.folder / "last.pt")
    assert f"--allow-write {scratch.folder}" in scratch.refusal


@needs_landlock
@pytest.mark.parametrize("command", ["echo > {}/small.pt", "rm -r {}/out", "echo > last.pt"])
def test_the_kernel_stops_a_child_program(scratch, command):
    source = "import subprocess; subprocess.run('echo > mine && ' + line, shell=True, check=True)"
    code, output = run_child(scratch, source, line=command.format(scratch.folder))
    assert code == 1
    assert (scratch.copy / "mine").exists()
    assert scratch.refusal is None and "child program" in refusal_by_kernel(output)
    assert refusal_by_kernel("AssertionError: the loss is NaN") is None


def test_without_landlock_python_is_still_guarded_and_the_reader_is_told(scratch, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    assert run_child(scratch, "path.unlink()", path=scratch.folder / "last.pt")[0] == 1
    assert "tried to delete" in scratch.refusal
    assert refusal_by_kernel("Permission denied") is None
    assert "writes by child programs" in out_of_reach(whole_process=True)


@needs_landlock
def test_the_notice_fits_the_protection():
    assert "writes by child programs" not in out_of_reach(whole_process=True)
    assert "writes by child programs" in out_of_reach(whole_process=False)


@pytest.mark.slow
def test_a_fresh_interpreter_is_guarded(scratch, monkeypatch):
    monkeypatch.setattr(processes, "can_fork", lambda: False)
    source = "import torch; torch.save(1, 'last.pt'); torch.save(1, path)"
    assert run_child(scratch, source, path=scratch.folder / "last.pt")[0] == 1
    assert "torch.save" in scratch.refusal
    assert torch.load(scratch.copy / "last.pt") == 1


FRAMEWORKS = {
    "tensorboard": """
        from torch.utils.tensorboard import SummaryWriter
        def train(folder):
            with SummaryWriter(folder) as writer:
                writer.add_scalar("loss", 1.0)
    """,
    "transformers": """
        import torch
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}
        def train(folder):
            options = dict(max_steps=3, save_steps=1, save_total_limit=1, report_to="tensorboard")
            arguments = TrainingArguments(folder, use_cpu=True, **options)
            Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 8).train()
    """,
    "lightning": """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, x):
                return self.layer(x).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        def train(folder):
            saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=saver)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_saves_into_the_copy_and_nowhere_else(scratch, framework):
    pytest.importorskip(framework)
    source = f"""{FRAMEWORKS[framework]}
        train("images")
        assert kept.refusal is None, kept.refusal
        print("trained")
        train(str(kept.folder / "out"))
    """
    _, output = run_child(scratch, source, kept=scratch, __name__="train")
    assert "trained" in output, output
    assert len(os.listdir(scratch.copy / "images")) > 1
    assert str(scratch.folder / "out") in scratch.refusal  # Lightning swallows the error itself


@pytest.mark.skipif(sys.platform != "linux", reason="needs an atomic exchange")
def test_workers_read_and_write_a_linked_folder_at_once(scratch):
    def work(index):
        Path(f"images/cats/{index}.cache").write_text("new")
        return Path(f"images/cats/{index}.txt").read_text()

    for _ in range(20):
        scratch.renew()
        with guarded(scratch, whole_process=False), ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == ["cat"] * 8


@pytest.mark.skipif(os.name != "posix", reason="needs dir_fd")
def test_a_write_relative_to_an_open_folder_is_refused(scratch):
    folder = os.open(scratch.folder, os.O_RDONLY)
    with guarded(scratch, whole_process=False):
        with pytest.raises(PermissionError):
            os.open("small.pt", os.O_WRONLY | os.O_TRUNC, dir_fd=folder)
        with pytest.raises(PermissionError):
            os.remove("small.pt", dir_fd=folder)
    os.close(folder)


@pytest.mark.slow
def test_compiled_code_is_guarded_and_the_guard_is_not_compiled(scratch):
    source = """
        import torch
        @torch.compile(backend="eager")
        def step(x):
            y = x.sin()
            open("last.pt", "w").close()
            return y.cos()
        step(torch.ones(1))
        print(torch._dynamo.utils.counters["frames"]["total"])
    """
    counts = []
    for work in (
        functools.partial(execute, source),
        functools.partial(execute_guarded, scratch, source),
    ):
        with contextlib.chdir(scratch.temporary):
            assert in_child(work, scratch.area / "output", 300).code == 0
        counts.append(int((scratch.area / "output").read_text().split()[-1]))
    assert counts[1] <= counts[0]  # the guard adds no frame to those that the compiler looks at
    assert (scratch.copy / "last.pt").read_text() == ""
