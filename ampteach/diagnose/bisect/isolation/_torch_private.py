"""The private interfaces of torch that isolation needs."""

import getpass
import os
import re
import tempfile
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
    """Inductor's default. Asking Inductor would take a second, to import it."""
    try:
        user = getpass.getuser()
    except (KeyError, ImportError, OSError):
        user = f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"
    return Path(tempfile.gettempdir(), "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))
