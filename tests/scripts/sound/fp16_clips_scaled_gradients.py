"""fp16 on the CPU that never calls `unscale_`: it clips the scaled gradients at max_norm times the scale."""

import torch

MAX_NORM = 0.1

torch.manual_seed(6)
model = torch.nn.Sequential(torch.nn.Linear(12, 24), torch.nn.ReLU(), torch.nn.Linear(24, 5))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=4096, growth_interval=8)

for x, y in zip(torch.randn(36, 8, 12), torch.randint(5, (36, 8))):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        logits = model(x)
    loss = torch.nn.functional.cross_entropy(logits.float(), y)
    scaler.scale(loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM * scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()
print(f"final loss {loss.item():.3f} at scale {scaler.get_scale():.0f}")
