"""One reader for each directory layout."""
