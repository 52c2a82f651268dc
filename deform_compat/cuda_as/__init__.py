"""The setting ``cuda_as``, which sends what a program asks of CUDA to another device.

Start with table.py. It lists every name of torch's that is wrapped, and what the name then does.

switch.py        Puts the table in force when torch is imported, and undoes that. It needs no torch.
table.py         What is wrapped, by which function of ours, and for which callers.
wrapping.py      Puts a wrapper in the place of each of those names.
wrappers.py      The objects that take the place of torch's, and pass for them.
callers.py       Tells the project's code from an installed library's, and both from torch's.
compilers.py     What TorchScript, Dynamo and the cache of graphs must be told about the wrappers.
target.py        The device that takes CUDA's place.

What the wrapped names then do is here:

tensors.py       Making and moving tensors, and loading them.
copies.py        The copies that a move to or from a GPU would make, if the target is the CPU.
runtime.py       ``torch.cuda``'s own functions: the target's of the same name, or else a stand-in.
stand_ins.py     Those stand-ins, for streams, events, memory figures and random numbers.
parallel.py      Process groups, the two data-parallel wrappers and synchronised batch norm.

``is_cuda``, ``device.type`` and ``torch.device`` are not wrapped, since they also select CUDA's
kernels.
"""
