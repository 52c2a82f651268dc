"""Fused Triton kernels for GPUs. Only ``kernels`` imports Triton, and only on first use."""
