"""Published split lists, video groups and split schemes."""
