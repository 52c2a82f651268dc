"""Times the back ends beside torchvision and the ordinary operators.

layers.py      the sets of layers
selection.py   which of them the command line asks for
baselines.py   the ordinary operator that each deformable one is compared with
contenders.py  all that can run a layer, as tasks to time
timing.py      times tasks in turns
report.py      runs the whole benchmark, and prints it
"""
