"""The variable-size collectives that data-parallel MoE uses and vLLM's CPU communicator lacks."""

import torch


def all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [all_gatherv(self, tensor, dim, sizes) for tensor in tensors]
    parts = [None] * self.world_size
    torch.distributed.all_gather_object(parts, tensors, group=self.cpu_group)
    return torch.cat(parts, dim)


def reduce_scatterv(self, tensor, dim=-1, sizes=None):
    total = self.all_reduce(tensor.clone())
    return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group].contiguous()


def install():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv = all_gatherv
    CpuCommunicator.reduce_scatterv = reduce_scatterv
