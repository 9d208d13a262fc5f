"""The private interfaces of torch that isolation needs."""

from pathlib import Path

# The methods of `torch._C` that open a file themselves, each with its name for the reader.
WRITERS_MODULE = "torch._C"
WRITERS = {
    "PyTorchFileWriter.__init__": "torch.save",
    "ScriptModule.save": "torch.jit.save",
    "ScriptModule._save_for_mobile": "torch.jit.save",
    "ScriptFunction.save": "torch.jit.save",
    "_autograd._ProfilerResult.save": "torch.profiler",
}


def compiler_cache() -> Path:
    """Inductor's default. It is imported late, since that can take a second."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return Path(default_cache_dir())
