"""Face detectors, and the engines that run them."""
