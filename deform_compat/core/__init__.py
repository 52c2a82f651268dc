"""The validated call, the back-end protocol and what all back ends share."""
