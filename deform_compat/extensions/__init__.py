"""Stands in for the compiled extensions of mmcv, DCNv2, Deformable-DETR and others.

An entry point is one function of such an extension, such as ``mmcv._ext.deform_conv_forward``.
A real build is the extension itself, compiled by the user.

``patch(extensions=True)`` gets in front of an extension in these ways. Each file says what it
hooks, when, and how that is undone.

    finder.py        An import of a listed name finds no such module, so it gets ours.
    namesakes.py     Tells a listed extension from an unrelated module that has the same name.
    unlisted.py      An import of any other name finds nothing, and its sources are in the project.
    fallback.py      An import finds a real build that fails to load, so it gets ours.
    builds.py        A project compiles its extension as it is imported, and that fails.
    installs/        A project compiles its extension as it is installed, and that fails.
    real_builds.py   A real build loads. It keeps each call that it neither refuses nor gets wrong.
    build_trial.py   Finds out whether a real build gets an entry point wrong.
    version.py       Answers a query for the version of the supplied ``DCNv3``.
    removed_names.py Supplies names that torchvision has removed, with empty_tensors.py.

An extension is known by the names that its sources bind. sources/ reads those, and rule.py decides
from them whether we supply it.

The project's own autograd function around the extension is wrapped too: see
rebinding/autograd_functions.py.

A call then goes down through three levels.

    supplied/        The modules that an import gets, loaded under upstream's names.
    entry_points/    Ordinary functions with upstream's signatures. Each packs its arguments.
    one file for each operator, with a typed function for each direction:
        convolution.py, attention.py, multi_view.py, aggregation.py   These go on to dispatch/.
        pooling.py with roi_pooling/                                  This is pure PyTorch.
        detection/                                                    NMS, RoIAlign and their kin.
"""
