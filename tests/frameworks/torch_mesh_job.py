"""Tensor, data and pipeline parallel on 8 ranks, with a checkpoint. Usage: torch_mesh_job.py STEPS"""

import sys

import rank
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, LAYERS_A_STAGE, BATCH, MICROBATCHES = 1024, 2, 512, 4
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def make_stage(mesh):
    """Layers have their numbers in the whole model, so that the stages' keys differ."""
    model = nn.Sequential()
    first = mesh["pipeline"].get_local_rank() * LAYERS_A_STAGE
    for number in range(first, first + LAYERS_A_STAGE):
        torch.manual_seed(number)
        block = Block().to(DEVICE)
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tensor"], plan)
        model.add_module(str(number), fully_shard(block, mesh=mesh["data"]))
    return fully_shard(model, mesh=mesh["data"])


def local_weights(model):
    return torch.cat([weight.detach().to_local().flatten() for weight in model.parameters()])


def restore_from_checkpoint(model):
    saved, folder = local_weights(model), rank.FOLDER / "checkpoint"
    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder)
    for weight in model.parameters():
        weight.detach().zero_()
    state = get_model_state_dict(model)
    checkpoint.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state)
    rank.expect(torch.equal(saved, local_weights(model)), "the checkpoint changed the weights")


def train(steps):
    mesh = init_device_mesh(DEVICE.type, (2, 2, 2), mesh_dim_names=("pipeline", "data", "tensor"))
    model, pipeline = make_stage(mesh), mesh["pipeline"]
    stage = PipelineStage(model, pipeline.get_local_rank(), 2, DEVICE, group=pipeline.get_group())
    schedule = Schedule1F1B(stage, MICROBATCHES, nn.functional.mse_loss)
    optimiser = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5, foreach=False)
    random = torch.Generator().manual_seed(mesh["data"].get_local_rank())
    inputs = torch.randn(BATCH, WIDTH, generator=random).to(DEVICE)
    losses, timed = [], rank.Steps(steps)
    for step in timed:
        if step == steps // 2:
            restore_from_checkpoint(model)
        parts = []
        if stage.is_first:
            schedule.step(inputs)
        else:
            schedule.step(target=inputs.flip(1), losses=parts)
        optimiser.step()
        optimiser.zero_grad()
        loss = sum(parts, torch.zeros((), device=DEVICE)).detach()
        dist.all_reduce(loss)
        losses.append(loss.item() / MICROBATCHES / 4)
    return {"losses": losses, "step_ms": timed.median_ms()}


Block().to(DEVICE)(torch.ones(8, WIDTH, device=DEVICE)).sum().backward()  # loads cuBLAS
rank.wait_for_turn()
if DEVICE.type == "cuda":
    dist.init_process_group("nccl", device_id=DEVICE)
else:
    dist.init_process_group("gloo")  # to try this program itself without a GPU
with rank.check("mesh"):
    rank.report("mesh", train(int(sys.argv[1])))
with rank.check("destroy_process_group"):
    dist.destroy_process_group()
rank.finish()
