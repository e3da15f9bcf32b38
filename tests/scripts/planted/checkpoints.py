"""How loop.py saves and resumes."""

import os

import torch
import torch.distributed as dist

CHECKPOINT = "last.pt"


class Checkpoints:
    """A part of the Loop. One file holds the shared state, and each rank's buffers and random state."""

    def stateful(self):
        parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler", "ema")}
        return {name: part for name, part in parts.items() if part is not None}

    def save(self):
        own = {"buffers": self.copy_buffers(), "random": torch.get_rng_state()}
        everyone = [own] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(everyone, own)
        if self.rank == 0 and self.is_worth_saving():
            state = {name: part.state_dict() for name, part in self.stateful().items()}
            counters = {name: getattr(self, name) for name in ("batches_done", "windows_done", "bad_windows")}
            self.write({**state, "counters": counters, "ranks": everyone}, CHECKPOINT)
        if self.ranks > 1:
            dist.barrier()

    def is_worth_saving(self):
        return all(tensor.isfinite().all() for tensor in self.model.state_dict().values())

    def write(self, state, path):
        torch.save(state, path + ".new")
        os.replace(path + ".new", path)

    def resume(self):
        if os.path.exists(CHECKPOINT):
            self.restore(torch.load(CHECKPOINT))

    def restore(self, state):
        for name, part in self.stateful().items():
            part.load_state_dict(state[name])
        vars(self).update(state["counters"])
        self.restore_buffers(state["ranks"][self.rank]["buffers"])
        torch.set_rng_state(state["ranks"][self.rank]["random"])
