"""Every example in a docstring runs, after the manual's imports."""

import doctest
import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import bptt_fit as bf

ROOT = Path(bf.__file__).parents[1]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("bptt_fit/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples(name):
    names = {"bf": bf, "md": bf.md, "functools": functools, "jax": jax, "jnp": jnp, "optax": optax}
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs=names)
    assert attempted and not failed
