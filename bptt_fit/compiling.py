"""Options for JAX and XLA."""

import os
from contextlib import AbstractContextManager
from typing import Any

import jax

QUICK_BUILD = {"xla_backend_optimization_level": 2}
"""For a program that does not repay the top level, which takes seconds over a few random draws."""

REPEATABLE = {
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,  # a sort, and not a launch for each index
}
"""Else a GPU adds to one place in any order, and no run could be resumed bit for bit."""


def light_build() -> dict[str, Any]:
    """For small arrays, which compile in half the time like this and gain nothing from threads."""
    options: dict[str, Any] = {
        "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
        "xla_cpu_multi_thread_eigen": False,
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    }
    if jax.__version_info__ < (0, 11):  # from then on there is no choice
        options["xla_cpu_use_fusion_emitters"] = False
    if not jax.config.values["jax_disable_most_optimizations"]:
        options["xla_backend_optimization_level"] = 1
    return options


def full_precision() -> AbstractContextManager[Any]:
    """For tracing. A GPU would round a product's factors to ten bits. A user's own choice wins."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jax.default_matmul_precision(chosen or "highest")
