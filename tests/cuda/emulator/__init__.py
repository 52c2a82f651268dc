"""An emulator of NVIDIA's GPUs, which runs compiled Triton kernels on this processor.

It takes the place of the driver, libcuda.so.1. So Triton's compiler and launcher are the real ones,
and so is ``cuda/launch.py``. CPU tensors stand in for the GPU's. It executes the PTX that each
cubin was made from, warp by warp, and was written from NVIDIA's manual of that instruction set.

``gpu.py``                  ``emulating("sm_90")``, which is all that a test needs
``library.py``              builds and loads the C++ below
``libcuda/driver.cpp``      the functions that Triton calls, and the limits of a launch
``libcuda/launch.h``        the order of blocks and warps
``libcuda/warp_runner.h``   branches and barriers within one warp
``libcuda/kernel.h``        decodes a kernel as it loads
``libcuda/ptx/``            reads the cubin and the text in it
``libcuda/machine/``        registers and memories, with their checks and counts
``libcuda/instructions/``   what each instruction does

It knows the instructions that our kernels compile to, and few others. Anything else is an error
that begins "the emulator does not know". To teach it one, start from ``instructions/table.h``, and
add a control to tests/cuda/on_emulator/test_controls.py. What it cannot show is in
docs/internals/testing.md.
"""
