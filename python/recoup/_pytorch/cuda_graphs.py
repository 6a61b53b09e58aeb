"""Has Inductor leave out CUDA graphs, which `mode="reduce-overhead"` and `"max-autotune"` ask for.

What such a graph saves lies in a pool of its own, at fixed addresses. Offloading frees none of it,
and running the graph again during backward overwrites results that are still needed.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from ..errors import RecoupWarning
from . import patches


@patches.shared
def leave_out(changes: patches.Patches) -> None:
    changes.wrap("torch._inductor.output_code.CompiledFxGraph.post_compile", _without_cuda_graphs)


def _without_cuda_graphs(finish: Callable[..., Any]) -> Callable[..., Any]:
    """`finish` is called once a graph is compiled, or found in the cache."""

    @functools.wraps(finish)
    def post_compile(graph: Any, *args: Any, **kwargs: Any) -> Any:
        # A backward graph follows the choice that is made here for its forward.
        trains = not (graph.fx_kwargs.get("is_inference") or graph.fx_kwargs.get("is_backward"))
        reason = graph.disabled_cudagraphs_reason
        if trains and graph.cudagraph_info is not None:
            warnings.warn(
                "torch.compile was asked for CUDA graphs, which cannot free what they save. Code "
                'that trains is compiled without them, as with mode="max-autotune-no-cudagraphs".',
                RecoupWarning,
                stacklevel=1,
            )
            graph.disabled_cudagraphs_reason = "recoup, which manages what is saved for backward"
        try:
            return finish(graph, *args, **kwargs)
        finally:
            graph.disabled_cudagraphs_reason = reason  # The graph may yet be written to the cache.

    return post_compile
