"""`isoserve collect-env`: what a bug report needs.

It must work in a broken install, so it imports only the standard library and tries the rest in children.
Everything that it prints is chosen by name, so that no key, host, user or path is among it.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from isoserve import __version__
from isoserve.backends.cpu import machine

_PACKAGES = """gguf httptools huggingface_hub jinja2 jsonschema llguidance msgspec numpy pillow
    prometheus-client psutil pyyaml regex rich starlette tokenizers transformers uvicorn uvloop xxhash
    mistral-common ray torch triton vllm"""
_FEATURES = """avx2 fma f16c avx_vnni avx512f avx512bw avx512vl avx512_vnni avx512_bf16 amx_bf16
    asimd asimddp i8mm bf16 sve"""
# A value is shown only if it is a number, a list of numbers or one of these words.
_PLAIN = re.compile(
    r"[0-9,| -]{0,200}|true|false|on|off|yes|no|auto|all|nobind|debug|info|warn|warning|error|critical|trace"
    r"|portable|avx2|avx512|avx512vnni|avx512bf16|neon|gloo|nccl",
    re.IGNORECASE,
)
_SHOWN = """ISOSERVE_ISA ISOSERVE_COMPRESS ISOSERVE_COLLECTIVES VLLM_CPU_KVCACHE_SPACE
    VLLM_CPU_OMP_THREADS_BIND VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_ALLOW_RUNTIME_LORA_UPDATING
    VLLM_ENABLE_RESPONSES_API_STORE VLLM_MAX_N_SEQUENCES VLLM_MAX_COMPLETION_PROMPTS VLLM_SERVER_DEV_MODE
    VLLM_LOGGING_LEVEL VLLM_HTTP_TIMEOUT_KEEP_ALIVE HF_HUB_OFFLINE TOKENIZERS_PARALLELISM OMP_NUM_THREADS
    CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING TRITON_INTERPRET NCCL_DEBUG NCCL_P2P_DISABLE"""
# For these variables, the report says only that they are set.
_NAMED = """VLLM_API_KEY OPENAI_API_KEY HF_TOKEN HF_HOME HF_HUB_CACHE HF_ENDPOINT RAY_ADDRESS RAY_AUTH_TOKEN
    HTTP_PROXY HTTPS_PROXY http_proxy https_proxy LD_PRELOAD LD_LIBRARY_PATH PYTHONPATH TMPDIR XDG_CACHE_HOME
    TRITON_CACHE_DIR GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME"""

_KERNELS = """
from isoserve.backends.cpu import kernels
names = kernels.instruction_sets()
for name in names:
    kernels.load(name)
say(", ".join(names), "load")
"""
_SERVER = """
import isoserve.engine.engine, isoserve.server.run
say("load")
"""
_GPUS = """
import torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
names = [f"{c.name} (sm_{c.major}{c.minor}, {c.total_memory >> 20} MiB)" for c in cards]
say(f"CUDA {torch.version.cuda};", ", ".join(names) or "no GPU") if torch.version.cuda else say("no CUDA")
"""
# An error's own words may hold paths, so only its kind and the module at fault are given.
_CHILD = """
import sys
say = lambda *words: print("\\nisoserve:", *words)
try:
    exec(sys.argv[1])
except Exception as error:
    module = isinstance(error, ImportError) and error.name
    say(f"FAILED with {type(error).__name__}" + (f" in {module}" if module else ""))
"""


def _in_child(code: str) -> str:
    """Run the code in a child process, since a bad native module can crash, and return what it reports."""
    command = [sys.executable, "-P", "-c", _CHILD, code]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    said = re.search("^isoserve: (.*)", child.stdout, re.MULTILINE)
    return said[1] if said else f"FAILED with exit status {child.returncode}"


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _line_of(file: str, key: str) -> str:
    found = re.search(rf"^(?:{key})\s*:\s*(.*)", Path(file).read_text(), re.MULTILINE)
    return found[1] if found else "unknown"


def _features() -> str:
    present = _line_of("/proc/cpuinfo", "flags|Features").split()
    return " ".join(name for name in _FEATURES.split() if name in present) or "none of note"


def _cores() -> str:
    allowed = f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} logical allowed"
    return f"{machine.default_threads()} usable within affinity and quota; {allowed}"


def _memory() -> str:
    whole, free = (
        int(_line_of("/proc/meminfo", key).split()[0]) >> 10 for key in ("MemTotal", "MemAvailable")
    )
    return (
        f"{machine.total_memory() >> 20} MiB usable within limits; the machine has {whole}, {free} available"
    )


def _driver() -> str:
    file = Path("/proc/driver/nvidia/version")
    # The rest of the file names the host that built the driver.
    found = re.search(r"\s(\d+\.\d+(?:\.\d+)?)\s", file.read_text()) if file.exists() else None
    return found[1] if found else "none"


_FACTS: dict[str, Callable[[], str]] = {
    "isoserve": lambda: __version__,
    "Python": lambda: f"{platform.python_implementation()} {platform.python_version()}",
    "System": lambda: f"{platform.system()} {platform.release()}, {' '.join(platform.libc_ver())}",
    "Distribution": lambda: platform.freedesktop_os_release()["PRETTY_NAME"],
    "Processor": lambda: f"{platform.machine()}, {_line_of('/proc/cpuinfo', 'model name|CPU part')}",
    "Features": _features,
    "Cores": _cores,
    "Memory": _memory,
    "Huge pages": lambda: Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text().strip(),
    "Kernels": lambda: _in_child(_KERNELS),
    "Engine and server": lambda: _in_child(_SERVER),
    "NVIDIA driver": _driver,
    "PyTorch": lambda: _in_child(_GPUS) if _version("torch") else "not installed",
}


def _lines() -> Iterator[str]:
    for name, read in _FACTS.items():
        try:
            yield f"{name}: {read()}"
        except Exception as error:
            yield f"{name}: unknown ({type(error).__name__})"
    yield "\nPackages:"
    yield from (f"  {name} {_version(name) or 'not installed'}" for name in _PACKAGES.split())
    yield "\nEnvironment:"
    for name in (*_SHOWN.split(), *_NAMED.split()):
        if (value := os.environ.get(name)) is not None:
            yield (
                f"  {name}={value}"
                if name in _SHOWN.split() and _PLAIN.fullmatch(value)
                else f"  {name} is set"
            )


def main(arguments: Sequence[str]) -> None:
    description = "Prints what a bug report needs, with no keys, paths, host names or user names."
    argparse.ArgumentParser("isoserve collect-env", description=description).parse_args(arguments)
    for line in _lines():
        print(line, flush=True)
