"""DeepSpeed, whose engine takes over the backward pass and the step."""

from misstep.attach.points import Point

SHARDING = {Point("deepspeed", "initialize"): "DeepSpeed's engine (ZeRO)"}
