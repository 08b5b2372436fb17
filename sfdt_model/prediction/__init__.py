"""Prediction on raw videos and stills. Only `export` and `calibration` require torch."""

SAMPLES_PER_SECOND = 4.0
CALIBRATION_FPR = 0.01
