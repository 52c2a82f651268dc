"""What this package does to other people's imports and functions, when, and how it is undone.

switch.py has the public functions, and decides which settings are in force. attachments.py lists
all that those settings attach to the process. This is the story, in order of time.

1.  Start-up (dormant.py). If DEFORM_COMPAT is set or ``enable`` has left its marker,
    ``deform_compat.pth`` asks for the auto-patch. So do ``run`` and ``deform_compat.auto``. That
    only puts an alarm in ``sys.meta_path``. The alarm calls ``switch.patch_on_import`` when the
    program imports a module in ``names.FOREIGN``, such as torch. The first use of one of our public
    functions does the same. A program that calls ``patch()`` itself needs none of this.

2.  The import hook (process/import_hook.py). We never import a library just to patch it, except
    that ``patch()`` imports torchvision. Each later step that concerns a module asks this
    hook for a callback right after that module has run, or at once if it has run already. A
    failure in such a callback is a warning, and the import succeeds.

3.  The switch (switch.py). ``patch()`` imports torchvision if the program has not, so steps 4 to 10
    are all in place when it returns. The auto-patch imports neither torch nor torchvision: it
    starts steps 8 to 10 at once, and leaves steps 4 to 7 to the program's ``import torchvision``.

4.  The rescue (rescue.py). While torchvision is being imported, we look at whether its C++ library
    has loaded. If not, we let the import finish, define the deformable operator ourselves
    (rescued_operator.py), and warn with the cause (diagnosis.py).

5.  The function swap (function_swap.py). ``torchvision.ops.deform_conv2d`` becomes a copy of ours.
    That serves every ``DeformConv2d``, and all code that looks the function up from then on.
    If the import of torchvision_npu replaces the function again, we take the place back.

6.  The operator's kernels (operator_kernels.py). A name that was imported earlier, a ``torch.ops``
    call and a captured graph all miss the swap. So we also register kernels for torchvision's
    operator, in front of its own. The FLOP counter gets a formula for it (dispatch/flops.py).

7.  The exporters (export/hooks.py). The ONNX exporters and Torch-TensorRT each learn of the
    operators when the program loads them. export/__init__.py has the detail.

8.  Extensions, if ``extensions`` is on (extensions/finder.py and builds.py). The import of a
    compiled extension that we know, by its name or its sources, gets our stand-in if the real one
    is missing or does not load. So does a failed ``torch.utils.cpp_extension.load``, and a
    ``setup.py`` goes on without it. A real one that loads is guarded against calls that it refuses.
    A few names that torchvision has removed are supplied too (extensions/removed_names.py).
    extensions/__init__.py has the detail.

9.  Rebinding (rebinding/watch.py). With ``fast``, we take over copies of attention that prove to be
    plain. With ``extensions``, we wrap the autograd functions that call an extension. Both are
    looked for in loaded code, and in each new subclass of ``nn.Module`` and ``autograd.Function``.
    Copies of attention are also looked for after imports. rebinding/__init__.py has the detail.

10. Another device for CUDA's work, if ``cuda_as`` names one (cuda_as/switch.py). Once torch is
    imported, the names in cuda_as/table.py are wrapped. A worker that ``multiprocessing`` starts
    afresh is handed the settings (workers.py). cuda_as/__init__.py has the detail.

11. The undo (attachments.py). After ``unpatch()``, at the end of a ``patched()`` block, and when a
    later ``patch()`` drops a setting, each attachment that is no longer wanted is taken off. If
    someone else has replaced one of our functions meanwhile, theirs is left in place.

12. Exit (report/verdict.py and report/process.py). ``verify`` and ``strict`` may fail the process,
    and ``report`` prints its table. settings/demands.py says whether the last two still hold.

These things are never undone:

    the import finders        Removing one would make an import on another thread skip a finder.
                              They find nothing while the patch is off.
    the operator's kernels    Removing one crashes any thread that is inside it. They pass each call
                              on to torchvision while the patch is off.
    a rescued torchvision     It cannot be imported again, and graphs refer to its operator.
    supplied modules          The models that were built on them need them.
    a wrong build's backward  It would spoil pending gradients. New graphs get the build's own.
    the wrappers of cuda_as   They leave torch, but a program may have kept one. So they pass each
                              call on, and TorchScript and Dynamo go on knowing them.
    the exit handlers         They must outlive the ``patched()`` block that asked for them.
    our own modules           torch keeps what they registered (process/single_copy.py).
"""
