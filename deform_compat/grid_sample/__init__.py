"""torch's ``grid_sample``: few launches, for accelerators that have no kernel of ours."""
