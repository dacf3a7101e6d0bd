"""All that poolalgo uses of other libraries without their promise. tests/backends/test_unofficial.py watches each."""

from cupy.cuda import driver

# CuPy's bindings of the driver's launches take plain integers, and are quicker for it than the public ones.
launch_kernel, launch_cooperative_kernel = driver.launchKernel, driver.launchCooperativeKernel
LaunchError = driver.CUDADriverError
