"""What the rest of the package needs of torch: argument checks, devices, and its private parts."""
