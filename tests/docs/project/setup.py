"""A stand-in for a cloned project's install. The test writes its source, which cannot compile."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="net",
    packages=["net"],
    ext_modules=[CUDAExtension("net._C", ["net/bind.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
