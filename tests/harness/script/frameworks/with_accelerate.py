import torch
from accelerate import Accelerator
from common import BATCH, args, data, loss_of, make_model, make_optimizer, make_schedule

precision = "no" if args.precision == "fp32" else args.precision
accelerator = Accelerator(gradient_accumulation_steps=args.accumulation, mixed_precision=precision)
model = make_model()
optimizer = make_optimizer(model.parameters())
loader = torch.utils.data.DataLoader(data, batch_size=BATCH)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, make_schedule(optimizer))

for _ in range(args.epochs):
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = loss_of(model(x), y)
            if args.skip and not loss.isfinite():
                del loss
                continue
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
