"""Prints the folder that torch is installed in, or says why the stand-in cannot serve it."""

import importlib.metadata
import sys

#: The stand-in is compiled against this release's private headers, and answers its calls of CUDA.
RELEASE = "2.14.1"
CANNOT_SERVE = 77


def refuse(found):
    print(
        f"The stand-in GPU needs torch {RELEASE} as PyPI has it for Linux, built for CUDA 13. "
        f"{sys.executable} has {found}.",
        file=sys.stderr,
    )
    sys.exit(CANNOT_SERVE)


try:
    torch = importlib.metadata.distribution("torch")
except importlib.metadata.PackageNotFoundError:
    refuse("no torch")
site = torch.locate_file("")
if torch.version.partition("+")[0] != RELEASE:
    refuse(f"torch {torch.version}")
if not all((site / path).exists() for path in ("torch/lib/libtorch_cuda.so", "nvidia/cu13")):
    refuse("another build")
print(site)
