"""Finding, following and cropping faces. Import the module that you need: some load heavy libraries."""
