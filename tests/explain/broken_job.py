"""A small Gloo job for torchrun. Its arguments are a fault and the rank that has it."""

import datetime
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

fault, culprit = sys.argv[1], int(sys.argv[2])
faulty = int(os.environ["RANK"]) == culprit
# On a busy machine, imports end further apart than the group's timeout.
ready = Path(os.environ["READY_FOLDER"])
(ready / os.environ["RANK"]).touch()
while len(list(ready.iterdir())) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.05)
if faulty and fault == "never-joins":
    time.sleep(600)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=4))
for step in range(6):
    size = 1024
    if faulty and step == 4:
        if fault == "raises":
            {}["label"]
        elif fault == "sleeps":
            time.sleep(600)
        elif fault == "fills-disk":
            with open("/dev/full", "wb", buffering=0) as file:
                torch.save(torch.ones(1 << 16), file)
        elif fault == "sends-more":
            size *= 4
    dist.all_reduce(torch.ones(size))
    if dist.get_rank() == 0:
        print(f"step {step} loss=1.0", flush=True)
dist.destroy_process_group()
