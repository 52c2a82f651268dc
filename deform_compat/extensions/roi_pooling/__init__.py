"""Deformable RoI pooling, in pure PyTorch and bounded memory. It has no back ends.

Each box is cut into bins, and an offset moves each bin. An output value is the mean of a grid of
bilinear samples in one bin.

    rois.py                 Checks the maps and the boxes.
    aligned.py              Says where the bins lie in mmcv's pooling.
    position_sensitive.py   Says where they lie in DCNv2's.
    layout.py               Turns either answer into one flat list of bins.
    taps.py                 Finds the pixels around each bin's samples, and their weights.
    bins.py                 Averages the samples of each bin in that list.
    decomposition.py        Does the same in standard operators, for an export.
    pool.py                 The forward and the backward, which take those steps.
"""
