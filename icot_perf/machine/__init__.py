"""The device, its NVML readings, the host, the libraries' versions and the user's cache."""
