"""Holds results to the float64 reference, by one pass rule.

    reference.py     What the reference gives for a call. It is also the back end "reference".
    expectation.py   The same for a large call, put together from crops that it can afford.
    tolerances.py    How far a result may be from the reference.
    comparison.py    The pass rule.

The rule has three users:

    probe.py         A back end proves itself on tiny calls before its first use.
    verify.py        ``verify=True`` checks the program's own calls.
    cases.py         The calls that ``deform-compat check`` makes.
"""
