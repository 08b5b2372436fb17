"""From stores to a trained run.

`train.py` sets a run up, and `parts.py` fits the recipe to the detector. A face then goes from `batches.py` through
`loop.py` to the losses in `train_step.py`.
"""
