"""Times the back ends beside stock torchvision and the ordinary operators."""
