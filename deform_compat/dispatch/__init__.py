"""From a user's call to a back end: routing, autograd, autocast and graph capture."""
