"""The one path from a call to a kernel: validate, route, count, differentiate, verify."""
