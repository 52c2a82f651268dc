"""What happens as a process ends: the table of ``report``, and the failures of ``strict`` and
``verify``.

    ledger.py      counts the calls, by layer and shape
    clocks.py      times them
    text.py        turns the ledger into a table
    findings.py    says what became of other people's code, and what to try
    process.py     prints the report at exit
    verdict.py     fails the process at exit
    witnesses.py   lets a process tell its strict ancestors that a call reached it
    program.py     finds out what kind of process this is, and how it is ending
    stderr.py      prints a message at exit
"""
