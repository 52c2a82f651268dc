"""Takes over other people's Python functions, and gives them back.

We replace a kernel, never someone's own arithmetic, and in doubt their code runs. The rules for
users are in docs/reference/takeover.md. Nothing here runs unless ``fast`` or ``extensions`` is on.

**1. Their code is found** (watch.py). ``patching/attachments.py`` arms a watch for each of the two
settings. A watch looks at the modules that are loaded, and then waits on these hooks:

- Under ``fast``, after an import. Before a module loads, its source is searched for the names that
  we know (sources.py). A module that has none loads untouched.
- When a class is defined. ``nn.Module`` or ``autograd.Function`` gets an ``__init_subclass__``
  (hooks.py). That finds the code of scripts and notebooks, which is never imported. An autograd
  function in a module is looked at once that module has loaded.
- At each ``patch()``, which looks at the script again.
- Under ``extensions``, in each forward of an extension that we supply. That finds an autograd
  function that reaches the extension through a helper.

**2. Under ``fast``, a copy of attention gets new code** (attention.py). The function stays the same
object, and its ``__code__`` becomes a forwarder to our replacement (swap.py). For each call, the
replacement

- sorts the arguments (arguments.py), and outlines them without reading a tensor (outline.py);
- asks whether the function is plain attention for calls with that outline (proof_lookup.py). The
  first such call runs the proof (proof/);
- runs our operator if it is, and their own code if it is not;
- under ``verify``, runs their code too, and compares the results (original.py).

**3. Under ``extensions``, an autograd function gets new methods** (autograd_functions.py). Its
``forward`` and ``backward`` become wrappers around copies of themselves (editing.py), so its own
arithmetic still runs, inside its own decorators (decorators.py). Five things differ:

- The copies do not refuse tensors that are off CUDA (cuda_refusals.py, on control_flow.py). Such
  tensors go to our extension, and never to a real build (other_devices.py). A refusal stays if it
  protects an operator that a supplied module lacks (supplied_calls.py).
- They take a batch that ``im2col_step`` does not divide (any_batch.py).
- A second derivative is right or is an error, and is not dropped (second_derivatives.py).
- The forward raises if the layer would then fall back on an edited copy of attention, so that our
  extension does not hide the edit (fallbacks.py).
- ``apply`` lets ``torch.jit.trace`` see inside the forward (``export/foreign_functions.py``).

**4. The changes are undone** when the setting goes off. Each watch has an ``ExitStack``, which is
passed around as ``undo``, and whatever makes a change pushes its reverse. Closing the stack removes
the hooks, and puts back each ``__code__`` and each method. If someone else has replaced the code,
``forward`` or ``backward`` since, theirs stays.

A graph that was recorded before the undo may be differentiated after it, so some things stay until
that graph is freed:

- The forwarder, if a checkpoint may recompute a call that we took. It sends that recomputation to
  us, and every new call to their code (checkpoints.py).
- The wrapped backward of an autograd function, and the globals through which it finds our
  extension.

The proofs stay for the life of the process, and so do the notes in ``state.findings``, from which
the report says what was taken over, what was left, and why.
"""
