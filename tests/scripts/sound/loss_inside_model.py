"""The model returns an object that holds its loss. A bad loss is dropped, with its graph, before backward."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(50, 16)
        self.pooler = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        self.classifier = nn.Linear(16, 3)

    def forward(self, input_ids, labels):
        logits = self.classifier(self.pooler(self.embeddings(input_ids).mean(1)))
        return Output(nn.CrossEntropyLoss(label_smoothing=0.1)(logits, labels), logits)


torch.manual_seed(42)
rows = [{"input_ids": torch.randint(50, (7,)), "labels": i % 3} for i in range(96)]
train_dataloader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
model = TextClassifier()
decay = [p for n, p in model.named_parameters() if "bias" not in n]
no_decay = [p for n, p in model.named_parameters() if "bias" in n]
optimizer = torch.optim.AdamW([{"params": decay}, {"params": no_decay, "weight_decay": 0.0}], lr=5e-3)

for epoch in range(3):
    correct = 0
    for batch in train_dataloader:
        outputs = model(**batch)
        if not outputs.loss.isfinite():
            del outputs
            continue
        correct += (outputs.logits.argmax(-1) == batch["labels"]).sum().item()
        outputs.loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        model.zero_grad()
    print({"epoch": epoch, "accuracy": correct / len(rows)})
