"""Start several JAX processes that talk on 127.0.0.1 alone."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path


def confine_collectives():
    """Gloo listens wherever the host's name leads, and JAX has no option for that."""
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")


def join(process, count, address, **options):
    import jax

    confine_collectives()
    jax.distributed.initialize(
        address,
        count,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        **options,
    )


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_together(commands, folder, timeout=600):
    """Run Python with each list of arguments at once. Returns their statuses and outputs."""
    # gRPC would send even the loopback's traffic to a proxy.
    env = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    env["JAX_PLATFORMS"] = "cpu"
    logs, processes = [Path(folder, f"{k}.log") for k in range(len(commands))], []
    with ExitStack() as stack:
        for command, log in zip(commands, logs, strict=True):
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                cwd=Path(__file__).parents[2],
                env=env,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        statuses = [process.wait(timeout) for process in processes]
    return statuses, [log.read_text() for log in logs]
