"""FairMOT builds its network as CenterNet does."""

from recipes.checks import centernet  # noqa: F401
