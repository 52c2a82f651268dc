"""Proves that someone's function is plain attention, and does nothing else.

Their code runs once on stand-ins for its arguments. These hold no numbers, and the sizes of the
batch, the queries, the heads and the maps are symbols. A stand-in allows only the steps of plain
attention, and tracks what each element has become. So the proof holds for any data and any size,
and reads nothing from a device.

    verdict.py     runs the proof, and says why it failed
    sandbox.py     what their code can reach besides its arguments
    opaque.py      stand-ins about which their code may learn nothing
    sizes.py       symbolic sizes
    axes.py        what a view does to a tensor's axes
    elements.py    the arithmetic that is allowed
    tensors.py     the stand-in for a tensor
"""
