"""Files, locks, downloads, and CPU and CUDA discovery."""
