"""A transformer over voxels with a heat-map head and a box head, in fp16 on a GPU."""

import argparse

import torch
import torch.nn as nn
import torch.nn.functional as F

PIXELS = 100.0


class Detector(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.vfe = nn.Linear(6, width)
        self.block = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.heatmap_head = nn.Linear(width, 1)
        self.box_head = nn.Linear(width, 2)

    def forward(self, batch):
        voxels = self.block(self.vfe(batch["voxels"]))
        heatmap = self.heatmap_head(voxels).squeeze(-1)
        sizes = self.box_head(voxels) * PIXELS

        hm_loss = F.binary_cross_entropy_with_logits(heatmap.float(), batch["centres"])
        area = sizes[..., 0] * sizes[..., 1]
        area_error = (area / batch["sizes"].prod(-1) - 1) ** 2
        loc_loss = ((sizes - batch["sizes"]).abs().sum(-1) / PIXELS + area_error).mean()
        return hm_loss + loc_loss, {"hm_loss": hm_loss.item(), "loc_loss": loc_loss.item()}


def scenes(count, batch_size):
    for _ in range(count):
        voxels = torch.randn(batch_size, 12, 6)
        yield {"voxels": voxels, "centres": (voxels[..., 0] > 1).float(), "sizes": 320 + 20 * voxels[..., 1:3]}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--loss_scale", type=float, default=32.0)
    parser.add_argument("--lr", type=float, default=3e-3)
    args = parser.parse_args()

    torch.manual_seed(666)
    model = Detector().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.05)
    scaler = torch.amp.GradScaler("cuda", init_scale=args.loss_scale)

    for it, batch in enumerate(scenes(48, batch_size=4)):
        batch = {key: value.cuda(non_blocking=True) for key, value in batch.items()}
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss, tb_dict = model(batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        scaler.step(optimizer)
        scaler.update()
        if it % 4 == 0:
            print(f"iter {it}: loss {loss.item():.3f}, scale {scaler.get_scale()}, {tb_dict}")


if __name__ == "__main__":
    main()
