"""Stand-ins for hardware and packages that the test machines lack. None of it is Huawei's code."""
