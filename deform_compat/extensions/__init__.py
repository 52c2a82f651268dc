"""Stand-ins for the compiled extensions of mmcv, DCNv2, DCNv3 and DCNv4: argument adapters."""
