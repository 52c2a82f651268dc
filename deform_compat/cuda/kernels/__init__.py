"""The code that runs on the GPU. Importing any of these modules imports Triton.

The kernels use these words:

- A *program* is one instance of a kernel. It computes one *tile* of the result.
- A *tap* is one position of the window, or for attention one of a query's points.
- *Bundle*, *segment*, *run* and *block* cut up the channels, as ``cuda/tiling.py`` describes.
- A *lane* is one place in a run. The lanes past the end of a segment are padding.
- A *row* is one run of one output pixel, so all of its lanes are sampled at one position.
- A *cell* is the four pixels around such a position, or a volume's eight.

A tile of samples is [rows, lanes]. With two runs to a block, it looks like this::

                      lane 0   lane 1   lane 2   lane 3
    pixel 0, run 0    chan 0   chan 1   chan 2   chan 3
    pixel 0, run 1    chan 4   chan 5   padding  padding
    pixel 1, run 0    chan 0   chan 1   chan 2   chan 3
    pixel 1, run 1    chan 4   chan 5   padding  padding

``tiling`` is a constant, so a test of one of its fields is settled as the kernel compiles.
"""
