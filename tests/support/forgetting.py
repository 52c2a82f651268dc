"""Makes the package forget what it has learnt of the back ends, as in a new process."""

from deform_compat.checking import probe
from deform_compat.dispatch import repeats, timings


def forget_probes():
    probe._verdicts.clear()
    probe._warned.clear()
    repeats.forget()


def forget_times():
    timings._times.clear()
    timings._failed_races.clear()
