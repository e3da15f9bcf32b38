"""A training loop that follows the `safe` policy. `--defect NAME` plants one bug from defects.py in it."""

import math
import os
from dataclasses import dataclass
from itertools import islice

import torch
import torch.distributed as dist
from checkpoints import Checkpoints
from defects import DEFECTS
from setting import BATCH_SIZE, IGNORED, TOKENS, Tagger, make_dataset, parse_options
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

CLIP_NORM = 1.0
MIN_SCALE = 1.0
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Window:
    """What one rank has seen of a window. The vote turns the last four into sums over all ranks."""

    length: int
    begun: int = 0
    accepted: int = 0
    units: int = 0
    troubles: int = 0
    dropped: int = 0


class Loop(Checkpoints):
    def __init__(self, options):
        self.options = options
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.dataset = make_dataset(options.epoch_batches * BATCH_SIZE * self.ranks, options.unequal_tokens)
        # Dividing by a full window's units before the backward pass keeps fp16 gradients in range.
        self.full_units = options.accumulation * BATCH_SIZE * TOKENS * self.ranks
        torch.manual_seed(0)
        self.model = Tagger(options.batch_norm, options.dropout)
        torch.manual_seed(self.noise_seed())
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: self.rate_factor(step))
        self.scaler = torch.amp.GradScaler(
            "cpu",
            init_scale=options.initial_scale,
            growth_factor=options.growth,
            growth_interval=options.growth_interval,
            enabled=options.precision == "fp16",
        )
        self.ema = None
        if options.ema is not None:
            self.ema = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(options.ema))
            self.ema.n_averaged += 1  # Or its first update would copy the weights.
        self.batches_done = self.windows_done = self.bad_windows = 0

    def noise_seed(self):
        return 1 + self.rank

    def rate_factor(self, step):
        steps = self.options.epochs * math.ceil(self.options.epoch_batches / self.options.accumulation)
        cosine = (1 + math.cos(math.pi * min(step / steps, 1))) / 2
        return {"constant": 1, "warmup": min((step + 1) / steps, 1), "cosine": cosine}[self.options.schedule]

    def samples(self, epoch, rank, skipped):
        order = torch.randperm(len(self.dataset), generator=torch.Generator().manual_seed(epoch))
        return order[rank :: self.ranks][skipped * BATCH_SIZE :].tolist()

    def run(self):
        options = self.options
        if options.resume:
            self.resume()
        for epoch in range(self.batches_done // options.epoch_batches, options.epochs):
            skipped = self.batches_done % options.epoch_batches
            samples = self.samples(epoch, self.rank, skipped)
            # Without a generator of its own, a loader draws from dropout's each time that it starts.
            batches = iter(DataLoader(self.dataset, BATCH_SIZE, sampler=samples, generator=torch.Generator()))
            # The windows are counted and not taken from the loader, so that a rank without data still joins them.
            for first in range(skipped, options.epoch_batches, options.accumulation):
                self.run_window(batches, Window(min(options.accumulation, options.epoch_batches - first)))

    def run_window(self, batches, window):
        buffers = self.copy_buffers()
        unlabelled_from = self.options.unlabelled_from
        for inputs, labels in islice(batches, window.length):
            if unlabelled_from is not None and self.batches_done + window.begun >= unlabelled_from:
                labels.fill_(IGNORED)
            window.begun += 1
            self.run_batch(inputs, labels, window)
        if self.ranks > 1:
            self.exchange_gradients(window)
            self.vote(window)
        applied = self.update(window)
        if not applied:
            self.restore_buffers(buffers)
        self.advance(applied)
        self.clear_gradients(window, applied)
        self.batches_done += window.length
        self.windows_done += 1
        if self.out_of_patience():
            raise RuntimeError(f"{self.bad_windows} bad windows in a row")
        if self.options.checkpoint_every and self.windows_done % self.options.checkpoint_every == 0:
            self.save()

    def run_batch(self, inputs, labels, window):
        units_before = window.units
        pieces = [(inputs, labels)]
        while pieces:
            inputs, labels = pieces.pop()
            buffers, random_state = self.copy_buffers(), torch.get_rng_state()
            gradients = [None if p.grad is None else p.grad.clone() for p in self.parameters]
            try:
                finite = self.run_pass(inputs, labels, window)
            except torch.cuda.OutOfMemoryError:
                self.undo_failed_pass(gradients)
                self.restore_buffers(buffers)
                torch.set_rng_state(random_state)
                # BatchNorm would give other statistics to the halves than to the whole.
                if self.options.oom == "split" and not self.options.batch_norm and len(inputs) > 1:
                    pieces += reversed(list(zip(inputs.chunk(2), labels.chunk(2))))
                    continue
                window.troubles += 1
                window.dropped = 1
                return
            finally:
                self.reset_model()
            if not finite:
                self.restore_buffers(buffers)
                window.troubles += 1
                # An earlier half of this batch cannot be taken out of the gradient again.
                window.dropped |= window.units > units_before
                return
        window.accepted += 1

    def run_pass(self, inputs, labels, window):
        """Says whether the loss was finite. Its graph ends with this call either way."""
        units = int((labels != IGNORED).sum())
        loss = self.mean_loss(inputs, labels, units)
        if not loss.isfinite():
            self.drop_loss(loss, units, window)
            return False
        self.backward(loss * self.loss_weight(units, window))
        window.units += units
        return True

    def mean_loss(self, inputs, labels, units):
        return self.summed_loss(inputs, labels) / max(units, 1)

    def summed_loss(self, inputs, labels):
        dtype = DTYPES[self.options.precision]
        with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
            logits = self.model(inputs)
        return nn.functional.cross_entropy(logits.float(), labels, reduction="sum")

    def loss_weight(self, units, window):
        if self.options.normalise == "fixed":
            return 1 / (self.options.accumulation * self.ranks)
        return units / self.full_units

    def correction(self, window):
        """What the gradient is multiplied by, once the window's units are known."""
        return 1 if self.options.normalise == "fixed" else self.full_units / window.units

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def drop_loss(self, loss, units, window):
        print(f"rank {self.rank}: dropped a loss of {loss.item()}")

    def undo_failed_pass(self, gradients):
        for parameter, gradient in zip(self.parameters, gradients):
            parameter.grad = gradient

    def reset_model(self):
        self.model.reset()

    def copy_buffers(self):
        return [buffer.clone() for buffer in self.model.buffers()]

    def restore_buffers(self, copies):
        for buffer, copy in zip(self.model.buffers(), copies):
            buffer.copy_(copy)

    def exchange_gradients(self, window):
        # DistributedDataParallel reduces inside the last backward pass, which a rank that drops its batch never runs.
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)

    def vote(self, window):
        scales = [self.scaler.get_scale() * (rank == self.rank) for rank in range(self.ranks)]
        ballot = torch.tensor([window.accepted, window.units, window.troubles, window.dropped, *scales])
        dist.all_reduce(ballot)
        window.accepted, window.units, window.troubles, window.dropped = ballot[:4].int().tolist()
        self.compare_scales(ballot[4:].tolist())

    def compare_scales(self, scales):
        if len(set(scales)) > 1:
            raise RuntimeError(f"the ranks have different loss scales: {scales}")

    def update(self, window):
        """Says whether the window was applied."""
        empty = window.accepted == 0 or (self.options.normalise == "units" and window.units == 0)
        applied = overflow = backs_off = False
        if not (empty or window.dropped):
            for parameter in self.parameters:
                parameter.grad.mul_(self.correction(window))
            self.unscale()
            overflow = not self.gradient_is_finite()
            backs_off = overflow and self.scaler.is_enabled() and self.scaler.get_scale() > MIN_SCALE
            if overflow:
                self.skip()
            else:
                self.clip()
                self.scaler.step(self.optimizer)
                applied = True
            self.update_scale(overflow)
        # A back-off is routine: it neither counts nor ends a streak.
        if window.troubles or (overflow and not backs_off):
            self.count_bad_window(window)
        elif not overflow:
            self.count_clean_window()
        return applied

    def unscale(self):
        self.scaler.unscale_(self.optimizer)

    def gradient_is_finite(self):
        return all(parameter.grad.isfinite().all() for parameter in self.parameters)

    def clip(self):
        nn.utils.clip_grad_norm_(self.parameters, CLIP_NORM)

    def skip(self):
        print(f"rank {self.rank}: skipped window {self.windows_done}")

    def update_scale(self, overflow):
        self.scaler.update()
        if self.scaler.get_scale() < MIN_SCALE:
            self.scaler.update(new_scale=MIN_SCALE)

    def count_bad_window(self, window):
        self.bad_windows += 1

    def count_clean_window(self):
        self.bad_windows = 0

    def out_of_patience(self):
        return self.bad_windows > self.options.patience

    def advance(self, applied):
        if applied:
            self.advance_schedule()
            self.advance_ema()

    def advance_schedule(self):
        self.scheduler.step()

    def advance_ema(self):
        if self.ema is not None:
            self.ema.update_parameters(self.model)

    def clear_gradients(self, window, applied):
        self.optimizer.zero_grad()


def build(options):
    planted = [DEFECTS[options.defect]] if options.defect else []
    return type("Planted", (*planted, Loop), {})(options)


def main():
    options = parse_options(DEFECTS)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    loop = build(options)
    loop.run()
    print(f"rank {loop.rank}: the weights sum to {sum(parameter.sum().item() for parameter in loop.parameters):.9f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
