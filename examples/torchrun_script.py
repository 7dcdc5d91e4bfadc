"""An ordinary DDP script. The one change for factorbench is `factorbench.steps` around its batches."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import factorbench

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=256)
width = parser.parse_args().width

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
model = nn.parallel.DistributedDataParallel(layers.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = [torch.randn(128, 64) for _ in range(100)]

try:
    for _epoch in range(300):
        for batch in factorbench.steps(batches, units=len):
            x = batch.to(device)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True) / 8).backward()
            optimizer.step()
finally:
    dist.destroy_process_group()
