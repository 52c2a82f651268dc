"""Proves that someone's function is plain attention, and does nothing else.

Their code runs once on stand-ins for its arguments. These hold no numbers, and the sizes of the
batch, the queries, the heads and the maps are symbols. A stand-in allows only the steps of plain
attention, and tracks what each element has become. So the proof holds for any data and any size,
and reads nothing from a device. Any other step raises, which ends the proof with a "no".

    verdict.py     runs the proof, checks its result, and says why it failed
    readings.py    the ways to read a call, and the stand-in arguments for each
    sandbox.py     what their code can reach besides its arguments
    functions.py   the stand-ins for torch's functions
    tensors.py     the stand-in for a tensor
    elements.py    what a tensor's elements may be, and the arithmetic that is allowed
    axes.py        what a view does to a tensor's axes
    sizes.py       symbolic sizes
    opaque.py      stand-ins about which their code may learn nothing

The annotations of a stand-in's methods say what plain attention passes. Their code may pass
anything, and the error that follows also ends the proof.
"""
