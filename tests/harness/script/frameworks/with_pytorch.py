"""The loop of PyTorch's own documentation on mixed precision, written for CUDA."""

import torch
from common import args, loss_of, make_loader, make_model, make_optimizer, make_schedule

model = make_model().cuda()
optimizer = make_optimizer(model.parameters())
schedule = make_schedule(optimizer)
scaler = torch.amp.GradScaler("cuda", enabled=args.precision == "fp16")
dtype = torch.bfloat16 if args.precision == "bf16" else torch.float16

for _ in range(args.epochs):
    for i, (x, y) in enumerate(make_loader()):
        with torch.autocast("cuda", dtype=dtype, enabled=args.precision != "fp32"):
            loss = loss_of(model(x.cuda()), y.to("cuda")) / args.accumulation
        if args.skip and not loss.isfinite():
            del loss
            continue
        scaler.scale(loss).backward()
        if (i + 1) % args.accumulation == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
