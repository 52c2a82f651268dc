"""A stand-in for a cloned project's script, which demands CUDA."""

import torch
from my_detector import build_model

model = build_model().cuda()
for _ in range(2):
    model(torch.randn(1, 3, 32, 48, device="cuda")).sum().backward()
