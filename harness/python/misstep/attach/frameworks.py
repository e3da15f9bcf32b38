"""What all frameworks have in common. A new one is a file of its own, and a line in each of these."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType

from misstep.attach import accelerate, cuda_on_cpu, deepspeed, libraries, lightning, sharding, speechbrain, transformers

# Beside `torch.save`. Each takes the contents, and then a path.
SAVES = (*lightning.SAVES, libraries.SAFETENSORS_SAVE)
# A framework's step gets the whole batch, labels and all, before the script's code has touched it. With each goes
# the way from its `self` to the model, and to the objects that count steps and epochs.
TRAINING_STEPS = {
    **dict.fromkeys(lightning.TRAINING_STEPS, lightning.model_and_counters),
    **dict.fromkeys(transformers.TRAINING_STEPS, transformers.model_and_counters),
}

# The module and the function from which each steps the optimizer, where the script leaves that to it.
_UPDATES = {
    **dict.fromkeys(accelerate.UPDATES, "accelerate"),
    **dict.fromkeys(lightning.UPDATES, "lightning"),
    **dict.fromkeys(speechbrain.UPDATES, "speechbrain"),
    **dict.fromkeys(transformers.UPDATES, "transformers"),
}


def owner_of_update(frames: Iterable[FrameType]) -> str | None:
    """The outermost, as the Trainer steps through Accelerate. `frames` go outwards."""
    owners = (_UPDATES.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)) for frame in frames)
    return [None, *filter(None, owners)][-1]


def install_cuda_on_cpu() -> None:
    """It does nothing until `cuda_on_cpu.configure` switches it on."""
    cuda_on_cpu.install()
    sharding.follow_cuda_on_cpu()
    deepspeed.follow_cuda_on_cpu()
    lightning.follow_cuda_on_cpu()
    accelerate.follow_cuda_on_cpu()
    transformers.follow_cuda_on_cpu()
