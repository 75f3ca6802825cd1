"""JAX's collectives on a process for each rank, with nothing on standard error."""

import os
import socket

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import numpy
import rank
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def collectives(x):
    onward = [(i, (i + 1) % rank.NRANKS) for i in range(rank.NRANKS)]
    return (
        jax.lax.psum(x, "ranks"),
        jax.lax.all_gather(x, "ranks", tiled=True),
        jax.lax.psum_scatter(x, "ranks", tiled=True),
        jax.lax.all_to_all(x, "ranks", 0, 0, tiled=True),
        jax.lax.ppermute(x, "ranks", onward),
    )


address = f"127.0.0.1:{rank.share('port', free_port)}"
jax.distributed.initialize(
    address, rank.NRANKS, rank.RANK, local_device_ids=[0], coordinator_bind_address=address
)
mesh, spec = Mesh(numpy.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
run = jax.jit(jax.shard_map(collectives, mesh=mesh, in_specs=spec, out_specs=spec))
rank.wait_for_turn()
with rank.check("collectives"):
    whole = numpy.arange(rank.NRANKS * 4096, dtype=numpy.float32).reshape(rank.NRANKS, -1)
    x = jax.make_array_from_process_local_data(NamedSharding(mesh, spec), whole[rank.RANK])
    results = run(x)
    parts = whole.reshape(rank.NRANKS, rank.NRANKS, -1)[:, rank.RANK]
    expected = [whole.sum(0), whole.ravel(), parts.sum(0), parts.ravel(), whole[rank.RANK - 1]]
    for number, (result, right) in enumerate(zip(results, expected, strict=True)):
        rank.expect(numpy.array_equal(result.addressable_data(0), right), f"result {number}")
rank.report("printed", (rank.FOLDER / "log").read_text())
jax.block_until_ready(run(x))  # no rank leaves before all have read it
rank.finish()
