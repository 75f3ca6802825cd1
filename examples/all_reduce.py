"""A first program: every rank adds its array to those of the others.

torchrun --nproc-per-node 4 examples/all_reduce.py
mpirun -np 4 python examples/all_reduce.py
"""

import libcomm
import numpy

with libcomm.Communicator.from_environment(memory="host") as comm:
    values = numpy.full(4, comm.rank + 1.0)
    comm.all_reduce(values)
    assert (values == sum(range(1, comm.nranks + 1))).all()
    print(f"rank {comm.rank} of {comm.nranks} has {values}")
