"""Lets a project's ``pip install`` succeed without an extension that we can supply.

What is hooked: ``CUDAExtension`` and ``BuildExtension`` in ``torch.utils.cpp_extension``, and for a
``setup.py`` that stops without CUDA, its questions about CUDA. All are left alone unless a
``setup.py`` is running.
When: builds.py asks, while ``extensions`` is on.
The undo: it is builds.py's, and puts all of torch's own back.

    setup_script.py   Gets the ``setup.py`` as far as its builds.
    build_step.py     Runs each build, and leaves out one that fails if we can supply it.
    notices.py        Says what was left out, where pip would hide that.
"""
