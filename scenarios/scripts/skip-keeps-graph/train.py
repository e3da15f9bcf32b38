"""Continuous sign-language recognition with CTC loss, in fp16 on a GPU. A batch with a bad loss is skipped."""

import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

GLOSSES = 12


class SLRModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.frame_encoder = nn.Sequential(nn.Linear(24, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU())
        self.temporal = nn.Sequential(nn.Conv1d(48, 32, 3, padding=1), nn.ReLU())
        self.classifier = nn.Linear(32, GLOSSES)
        self.ctc = nn.CTCLoss(reduction="none")

    def forward(self, video):
        features = self.temporal(self.frame_encoder(video).transpose(1, 2))
        return {"features": features, "logits": self.classifier(features.permute(2, 0, 1))}

    def criterion(self, ret_dict, label):
        frames, size, _ = ret_dict["logits"].shape
        log_probs = ret_dict["logits"].float().log_softmax(-1)
        return self.ctc(log_probs, label, torch.full((size,), frames), torch.full((size,), label.size(1))).mean()


def seq_train(loader, model, optimizer, scaler):
    model.train()
    losses = []
    for batch_idx, (video, label) in enumerate(loader):
        video, label = video.cuda(), label.cuda()
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype=torch.float16):
            ret_dict = model(video)
            loss = model.criterion(ret_dict, label)
        if math.isinf(loss.item()) or math.isnan(loss.item()):
            print(f"batch {batch_idx}: the loss is {loss.item()}")
            continue
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return sum(losses) / max(len(losses), 1)


def main():
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(48, 64, 24), torch.randint(1, GLOSSES, (48, 3)))
    loader = DataLoader(dataset, batch_size=4, shuffle=True)
    model = SLRModel().cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=1e-4)
    scaler = torch.amp.GradScaler("cuda", init_scale=256.0)
    for epoch in range(3):
        print(f"epoch {epoch}: mean training loss {seq_train(loader, model, optimizer, scaler):.4f}")


if __name__ == "__main__":
    main()
