"""A stand-in for the reader's script. It fails if a page switches us on to no effect."""

import os

import torch
from my_project import build_model

import deform_compat

build_model()(torch.randn(1, 3, 8, 8)).sum().backward()
assert bool(deform_compat.stats()) == (os.environ.get("DEFORM_COMPAT") != "0")
