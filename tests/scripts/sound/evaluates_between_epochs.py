"""One function for both phases, so that validation uses the same loss line. It keeps and reloads the best weights."""

import copy

import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(17)
features = torch.randn(128, 9)
splits = random_split(TensorDataset(features, (features[:, :3]).argmax(1)), [96, 32])
dataloaders = {"train": DataLoader(splits[0], 8, shuffle=True), "val": DataLoader(splits[1], 8)}


def train_model(model, criterion, optimizer, scheduler, num_epochs):
    best_weights, best_loss = copy.deepcopy(model.state_dict()), float("inf")
    for epoch in range(num_epochs):
        for phase in ["train", "val"]:
            model.train(phase == "train")
            running_loss = 0.0
            for inputs, labels in dataloaders[phase]:
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    loss = criterion(model(inputs), labels)
                    if phase == "train":
                        loss.backward()
                        if nn.utils.clip_grad_norm_(model.parameters(), 2.0).isfinite():
                            optimizer.step()
                running_loss += loss.item() / len(dataloaders[phase])
            print(f"{epoch} {phase} Loss: {running_loss:.4f}")
        scheduler.step(running_loss)
        if running_loss < best_loss:
            best_weights, best_loss = copy.deepcopy(model.state_dict()), running_loss
    model.load_state_dict(best_weights)


net = nn.Sequential(nn.Linear(9, 18), nn.ReLU(), nn.Dropout(0.2), nn.Linear(18, 3))
sgd = torch.optim.SGD(net.parameters(), lr=0.1)
train_model(net, nn.CrossEntropyLoss(), sgd, torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, patience=0), 3)
