"""The public functions, and the one path that every call takes from there to a kernel.

    functions.py   The public functions. Each packs its arguments into its operator's records.
    request.py     Checks the limits of size, casts under autocast, and validates.
    path.py        Looks at who is watching. An ordinary call goes on to execute.py. A call that is
                   being compiled or traced goes into the graph, by graphs.py, and comes back
                   through the dispatcher operators of library.py when that graph runs.
    execute.py     Gets a decision, counts the call, runs it, and verifies it.
    decision.py    Lets autotune.py time the rivals, and then asks routing.py.
    routing.py     The first back end in line with no reason to decline.
    autograd.py    Takes the backward to the forward's back end, if that can still run it. A
                   backward that comes alone, from a graph or an extension's caller, is routed anew.

repeats.py lets a call skip validation from its second time, and routing from its third.
"""
