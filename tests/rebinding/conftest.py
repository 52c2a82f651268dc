from tests.extensions.conftest import ops, plant, supplied

__all__ = ["ops", "plant", "supplied"]
