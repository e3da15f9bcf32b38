"""A vision transformer under timm's scaler, optimizer, mixup and EMA. `broken` clears the gradient at every batch."""

import sys

import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, NativeScaler, random_seed

random_seed(0)
model = timm.create_model("test_vit", num_classes=4, img_size=32, depth=1).cuda()
optimizer = create_optimizer_v2(model, "lamb", lr=1e-3, weight_decay=0.05)
average, scaler, mixup, criterion = ModelEmaV3(model), NativeScaler(), Mixup(num_classes=4), SoftTargetCrossEntropy()
data = torch.utils.data.TensorDataset(torch.randn(48, 3, 32, 32), torch.randint(4, (48,)))
for _ in range(3):
    for index, (images, labels) in enumerate(torch.utils.data.DataLoader(data, 4, shuffle=True)):
        images, targets = mixup(images.cuda(), labels.cuda())
        if index % 2 == 0 or "broken" in sys.argv:
            optimizer.zero_grad()  # Here.
        with torch.autocast("cuda"):
            loss = criterion(model(images), targets) / 2
        scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters(), need_update=index % 2 == 1)
        if index % 2 == 1:
            average.update(model)
