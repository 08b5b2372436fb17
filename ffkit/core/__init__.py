"""Errors, records, selection and fingerprints: the definitions that every other package shares."""
