"""A GAN in the DCGAN order: two backward passes for the discriminator, then one through it for the generator."""

import torch
import torch.nn as nn
import torch.optim as optim

torch.manual_seed(999)
nz = 4
dataloader = torch.utils.data.DataLoader(torch.randn(96, 6) * 0.5 + 2, batch_size=8, shuffle=True)
netG = nn.Sequential(nn.Linear(nz, 16), nn.ReLU(True), nn.Linear(16, 6))
netD = nn.Sequential(nn.Linear(6, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
criterion = nn.BCEWithLogitsLoss()
optimizerD = optim.Adam(netD.parameters(), lr=2e-4, betas=(0.5, 0.999))
optimizerG = optim.Adam(netG.parameters(), lr=2e-4, betas=(0.5, 0.999))


def step_if_finite(net, optimizer):
    if all(torch.isfinite(p.grad).all() for p in net.parameters()):
        optimizer.step()


for epoch in range(2):
    for real in dataloader:
        ones, zeros = torch.ones(len(real), 1), torch.zeros(len(real), 1)

        netD.zero_grad()
        errD_real = criterion(netD(real), ones)
        errD_real.backward()
        fake = netG(torch.randn(len(real), nz))
        errD_fake = criterion(netD(fake.detach()), zeros)
        errD_fake.backward()
        step_if_finite(netD, optimizerD)

        netG.zero_grad()
        errG = criterion(netD(fake), ones)
        errG.backward()
        step_if_finite(netG, optimizerG)
    print(f"[{epoch}] Loss_D: {(errD_real + errD_fake).item():.4f} Loss_G: {errG.item():.4f}")
