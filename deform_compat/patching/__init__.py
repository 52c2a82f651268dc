"""Puts the dispatcher in torchvision's place, and takes it out again."""
