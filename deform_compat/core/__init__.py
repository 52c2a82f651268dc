"""What everything above needs of torch: argument checks, devices, and its private parts."""
