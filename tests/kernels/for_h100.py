"""Compile an iteration of an experiment with XLA's whole GPU compiler, and describe the result.

Nothing is run, so this needs no GPU: only JAX's CUDA plugin and the CUDA toolkit.
"""

import importlib
import json
import re
import sys
from functools import partial

import jax
from jax.experimental import topologies

from bptt_fit.execution import Program
from bptt_fit.runs.definition.experiment import simulation_of, with_simulation
from bptt_fit.runs.loop import iteration

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  memory_bandwidth: 3352320000000 device_memory_size: 85049802752
  cuda_compute_capability { major: 9 minor: 0 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 22 } runtime_version { major: 13 }
"""
STEPS = 50  # in each half of a window

NO_LAUNCH = re.compile(r" (parameter|get-tuple-element|tuple|bitcast|constant)\(")


def optimised_text(name):
    experiment = importlib.import_module(f"bptt_fit.experiments.{name}").experiment()
    simulation = simulation_of(experiment).run.replace(burn_in=0, steps_per_window=2 * STEPS)
    experiment = with_simulation(experiment, simulation)
    carry = iteration.start(experiment, 0)
    (device,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology="1x1x1"
    ).devices
    there = jax.NamedSharding(jax.sharding.Mesh([device], ["one"]), jax.P())
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there),
        (carry, iteration.replica_shapes(experiment, carry.params)),
    )
    Program._platform = device.platform
    lowered = Program(partial(iteration.iterate, experiment, frozenset()))._lowered(*arguments)
    return lowered.stage.compile(lowered.options | {"xla_gpu_autotune_level": 0}).as_text()


def described(text):
    bodies = dict(re.findall(r"^%?([\w.\-]+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    lines, loops = text.splitlines(), []
    for line in (line for line in lines if " while(" in line):
        turns = re.search(r'known_trip_count":\{"n":"(\d+)', line)
        body = bodies[re.search(r"body=%?([\w.\-]+)", line)[1]].splitlines()
        launches = [x for x in body if not NO_LAUNCH.search(x)]
        loops.append(
            {
                "turns": int(turns[1]) if turns else None,
                "launches": len(launches),
                "reverse": "transpose(" in line,
                "nested": any(re.search(r" (while|conditional|call)\(", x) for x in launches),
            }
        )
    products = [x for x in lines if re.search(r" (dot|convolution)\(|__cublas\$(gemm|lt)", x)]
    scatters = [x for x in lines if " scatter(" in x]
    return {
        "loops": loops,
        "products": len(products),
        "rounded_products": [x for x in products if "highest" not in x.lower()],
        "unordered_scatters": [x for x in scatters if "unique_indices=true" not in x],
    }


if __name__ == "__main__":
    print(json.dumps(described(optimised_text(sys.argv[1]))))
