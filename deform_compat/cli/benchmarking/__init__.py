"""Times the back ends beside torchvision and the ordinary operators."""
