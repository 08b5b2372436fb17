"""The demo, and pipelines that extract, train, evaluate and write result tables."""
