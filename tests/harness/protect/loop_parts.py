"""Set-ups for the `careless` loop."""

SCALER = """
scaler = torch.amp.GradScaler("cpu", init_scale=256)
backward = lambda loss: scaler.scale(loss).backward()
update = lambda: (scaler.step(optimizer), scaler.update())
"""
