"""Train a network with constrained weights under FSDP2, with a distributed checkpoint.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py CHECKPOINT_FOLDER

Run it again, with any number of processes, and it goes on from the checkpoint.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import manifold_caution as mc

folder, device = Path(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")

torch.manual_seed(0)  # every process builds the same model
model = nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 1))
mc.constrain(model[0], "weight", mc.Sphere())  # each process steps its own rows
mc.constrain(model[2], "weight", mc.Stiefel())  # gathered for its step
fully_shard(model, mesh=dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),)))
optimizer = mc.AdamW(model.parameters(), lr=3e-3)  # after sharding, which replaces the tensors


def snapshot() -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if (folder / ".metadata").exists():
    dcp.load(state := snapshot(), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )

torch.manual_seed(1 + dist.get_rank())  # and each sees its own data
for step in range(101):
    x = torch.randn(64, 16, device=device)
    optimizer.zero_grad()
    loss = (model(x) - x[:, :1].sin()).square().mean()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        worst = max(mc.violations(model).values())  # all processes must call this
        if dist.get_rank() == 0:
            print(
                f"step {step}: loss {loss:.4f}, kept {optimizer.kept_share:.0%}, off by {worst:.0e}"
            )

dcp.save(snapshot(), checkpoint_id=folder)
dist.barrier()
dist.destroy_process_group()
# Gloo's threads outlive the group, and abort if they free a tensor while Python is shutting down.
sys.stdout.flush()
os._exit(0)
