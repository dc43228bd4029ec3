"""A fit that takes no time, and that misbehaves on request. It talks through files."""

import os
import signal
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import optax

import bptt_fit as bf


def experiment(target=2.0, lr=0.3, mode="plain"):
    if mode == "raise":
        raise KeyError("no such walk")
    if mode == "crash":
        os._exit(7)
    while mode == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(1)
    if mode == "warn":
        print("said aloud")
        warnings.warn("mind the gap", stacklevel=1)

    def simulation(params, noise, aux):
        error = (params["x"] - target + 0.01 * noise)[:, None]
        return SimpleNamespace(grad={"x": 2 * error}, loss=error**2), aux

    def evaluate(params, key):
        if mode == "killed" and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if mode == "gate" and Path("closed").exists():
            Path(f"waiting-{os.getpid()}-{os.getppid()}").touch()
            while Path("closed").exists():
                time.sleep(0.05)
        with Path("ledger").open("a") as ledger:
            print(target, lr, mode, jax.random.key_data(key), file=ledger)
        miss = abs(float(params["x"]) - target)
        return {"miss": miss, "passed": miss < 0.1, "beyond": abs(float(params["x"]) - 1)}

    optimizer = optax.sgd(lr)
    return bf.Experiment(
        bf.fit_bptt(simulation, optimizer.update, clipping=None),
        {"x": 0.0},
        optimizer.init,
        lambda key, params: jax.random.normal(key),
        replicas=2,
        iterations=8,
        evaluate=evaluate,
    )
