"""Makes the package forget what it has learnt of the back ends, as in a new process."""

from deform_compat.checking import probe
from deform_compat.dispatch import autotune
from deform_compat.settings import state


def forget_probes():
    probe._verdicts.clear()
    probe._warned.clear()
    state.epoch += 1


def forget_times():
    autotune._times.clear()
