"""A diffusion model under Accelerate. `broken` tests its loss and not its gradient."""

import sys

import accelerate
import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel

accelerate.utils.set_seed(0)
accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
model = UNet2DModel(8, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
noising, average = DDPMScheduler(100), EMAModel(model.parameters())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
schedule = get_scheduler("cosine", optimizer, num_warmup_steps=2, num_training_steps=12)
loader = torch.utils.data.DataLoader(torch.randn(32, 3, 8, 8), 4, shuffle=True)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
for _ in range(3):
    for images in loader:
        noise, times = torch.randn_like(images), torch.randint(100, (len(images),))
        with accelerator.accumulate(model):
            loss = torch.nn.functional.mse_loss(model(noising.add_noise(images, noise, times), times).sample, noise)
            if not loss.isfinite():
                raise FloatingPointError("the loss is not finite")
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                if not norm.isfinite() and "broken" not in sys.argv:
                    raise FloatingPointError("the gradient is not finite")
            optimizer.step()  # Here.
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            average.step(model.parameters())
