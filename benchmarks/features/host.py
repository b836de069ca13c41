"""dreamer, with the frames in host memory and the batch on the GPU."""

from dataclasses import replace

import torch

from .. import contenders
from ..contenders import Unfit, check_windows
from ..workloads import WORKLOADS

VARIANTS = [replace(WORKLOADS["dreamer"], name="dreamer-host", gpu_rows=None)]
check = check_windows


def need_gpu(contender):
    if contender.device != "cuda":
        raise Unfit("needs a GPU")


class Ours(contenders.Ours):
    def make(self):
        need_gpu(self)
        return self.workload.buffer(self.device, self.size * self.workload.envs, host=["obs"])


class OursGraph(contenders.OursGraph, Ours):
    pass


class TorchRL(contenders.TorchRL):
    """Storage on the CPU. The bytes travel through pinned memory, and are decoded on the GPU."""

    def create(self):
        need_gpu(self)
        self.gpu, self.device = self.device, "cpu"
        super().create()

    def decode(self, pixels):
        return super().decode(pixels.pin_memory().to(self.gpu, non_blocking=True))

    def sample(self):
        batch = dict(self.buffer.sample().view(self.workload.batch, self.workload.length).items())
        pixels = self.decode(batch.pop("obs"))
        return {key: x.to(self.gpu, non_blocking=True) for key, x in batch.items()} | {
            "obs": pixels
        }

    def wait(self):
        torch.cuda.synchronize()


CONTENDERS = {"gpu_replay": Ours, "gpu_replay-graph": OursGraph, "torchrl": TorchRL}
