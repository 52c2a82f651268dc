"""The CPU kernel: C++ inner loops in kernel/, planned and called from Python."""
