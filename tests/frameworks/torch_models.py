"""Two small training runs, the same on every library: DDP on convolutions, FSDP2 in bfloat16."""

from itertools import pairwise

import torch
from rank import NRANKS, RANK, Steps
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

CLASSES = 64


class Convolutions(nn.Sequential):
    learning_rate = 0.001

    def __init__(self):
        widths, layers = (3, 64, 128, 256, 512, 1024), []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(8, outputs), nn.GELU()]
        super().__init__(*layers, nn.Conv2d(1024, 1024, 1), nn.Flatten(), nn.Linear(1024, CLASSES))

    @staticmethod
    def batch(random):
        """Each class is one picture under noise."""
        pictures = torch.randn(CLASSES, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        labels = torch.randint(CLASSES, (32,), generator=random)
        return pictures[labels] + torch.randn(32, 3, 32, 32, generator=random), labels

    def distribute(self, device):
        return nn.parallel.DistributedDataParallel(self)


class Transformer(nn.Sequential):
    learning_rate = 0.0005

    def __init__(self):
        blocks = [
            nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True, norm_first=True)
            for _ in range(4)
        ]
        head = nn.Linear(512, CLASSES)
        super().__init__(nn.Embedding(CLASSES, 512), *blocks, nn.LayerNorm(512), head)

    @staticmethod
    def batch(random):
        tokens = torch.randint(CLASSES, (4, 32), generator=random)
        return tokens, (tokens * 5 + 1) % CLASSES

    def distribute(self, device):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
        mesh = init_device_mesh(device.type, (NRANKS,))
        for block in self:
            if isinstance(block, nn.TransformerEncoderLayer):
                fully_shard(block, mesh=mesh, mp_policy=policy)
        return fully_shard(self, mesh=mesh, mp_policy=policy)


MODELS = {"ddp": Convolutions, "fsdp2": Transformer}


def train(name, device, steps, alone=False):
    """Gives this rank's losses and its median step time. Each rank has data of its own.

    The optimiser is SGD, which unlike Adam shows a gradient of the wrong scale.
    """
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    kind, random = MODELS[name], torch.Generator().manual_seed(1 + RANK)
    batches = [[part.to(device) for part in kind.batch(random)] for _ in range(steps)]
    model = kind().to(device)
    if not alone:
        model = model.distribute(device)
    elif kind is Transformer:
        model = model.bfloat16()
    optimiser = torch.optim.SGD(model.parameters(), kind.learning_rate, momentum=0.9)
    losses, timed = [], Steps(steps)
    for step in timed:
        inputs, labels = batches[step]
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, -2).float(), labels.flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "step_ms": timed.median_ms()}
