"""Each way to split the model, with a sound way to clip under it. They are written for GPUs, as users write them."""

import contextlib

import torch
import torch.distributed as dist
from model import Block, build, criterion
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Whole:
    """One process, or DDP."""

    def __init__(self, precision):
        self.replica, self.replicas = dist.get_rank(), dist.get_world_size()
        self.half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        self.model = self.split(build().cuda())
        self.optimizer = self.make_optimizer()

    def split(self, model):
        return nn.parallel.DistributedDataParallel(model)

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def reducing(self, reduces):
        return contextlib.nullcontext() if reduces else self.model.no_sync()

    def gradients(self):
        return [each.grad for each in self.model.parameters() if each.grad is not None]

    def backward(self, x, y, scale):
        scale(criterion(self.model(x.cuda()), y.cuda())).backward()

    def clip(self, limit):
        return nn.utils.clip_grad_norm_(self.model.parameters(), limit)


class Zero(Whole):
    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=0.01)


class Fsdp1(Whole):
    has_original_parameters = False

    def split(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, wrap

        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=wrap.ModuleWrapPolicy([Block]),
            device_id=torch.cuda.current_device(),
            mixed_precision=MixedPrecision(self.half, self.half),
            use_orig_params=self.has_original_parameters,
        )

    def clip(self, limit):
        return self.model.clip_grad_norm_(limit)


class Fsdp1Original(Fsdp1):
    has_original_parameters = True


class Fsdp2(Whole):
    def split(self, model):
        return self.shard(model, init_device_mesh("cuda", (self.replicas,)))

    def shard(self, model, mesh):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for part in (*(each for each in model if isinstance(each, Block)), model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(self.half, torch.float32))
        return model

    def reducing(self, reduces):
        self.model.set_requires_gradient_sync(reduces)
        return contextlib.nullcontext()

    def clip(self, limit):
        return super().clip(limit).full_tensor()


class Hsdp(Fsdp2):
    def split(self, model):
        shape = (2, self.replicas // 2) if self.replicas > 1 else (1, 1)
        return self.shard(model, init_device_mesh("cuda", shape, mesh_dim_names=("copies", "shards")))


class TensorParallel(Whole):
    def split(self, model):
        self.parallelize(model, init_device_mesh("cuda", (self.replicas,)))
        self.replica, self.replicas = 0, 1
        return model

    def parallelize(self, model, mesh):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in model[1:3]:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def reducing(self, reduces):
        return contextlib.nullcontext()

    def clip(self, limit):
        """PyTorch's function takes no tensors of several meshes."""
        norms = [each.norm() for each in self.gradients()]
        norm = torch.stack([each.full_tensor() if hasattr(each, "full_tensor") else each for each in norms]).norm()
        for each in self.gradients():
            local(each).mul_((limit / (norm + 1e-6)).clamp(max=1))
        return norm


class Fsdp2TensorParallel(TensorParallel, Fsdp2):
    reducing = Fsdp2.reducing

    def split(self, model):
        width = min(self.replicas, 2)
        mesh = init_device_mesh("cuda", (self.replicas // width, width), mesh_dim_names=("data", "tensor"))
        self.replica, self.replicas = mesh["data"].get_local_rank(), mesh["data"].size()
        self.parallelize(model, mesh["tensor"])
        return self.shard(model, mesh["data"])


class Pipeline(Whole):
    """Two stages, of which further ranks hold shards."""

    def split(self, model):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        stages = min(self.replicas, 2)
        mesh = init_device_mesh("cuda", (stages, self.replicas // stages), mesh_dim_names=("stage", "data"))
        self.replica, self.replicas = mesh["data"].get_local_rank(), mesh["data"].size()
        index = mesh["stage"].get_local_rank()
        part = model[2 * index : 2 * index + 2] if stages > 1 else model
        if self.replicas > 1:
            fully_shard(part, mesh=mesh["data"])
        self.stage = PipelineStage(part, index, stages, torch.device("cuda"), group=mesh["stage"].get_group())
        # The schedule's own division would also reach the window's earlier batches.
        self.schedule = Schedule1F1B(self.stage, 2, lambda *pair: self.scale(criterion(*pair) / 2), scale_grads=False)
        return part

    def reducing(self, reduces):
        return contextlib.nullcontext()

    def backward(self, x, y, scale):
        self.scale = scale
        self.schedule.step(*[x] * self.stage.is_first, target=y if self.stage.is_last else None)

    def clip(self, limit):
        squares = sum(local(each).square().sum() for each in self.gradients())
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(self.model.parameters(), limit, squares.sqrt())
        return squares.sqrt()


LAYOUTS = {
    "ddp": Whole,
    "zero": Zero,
    "fsdp1": Fsdp1,
    "fsdp1-original": Fsdp1Original,
    "fsdp2": Fsdp2,
    "hsdp": Hsdp,
    "tensor": TensorParallel,
    "fsdp2-tensor": Fsdp2TensorParallel,
    "pipeline": Pipeline,
}
