"""Where a step's time goes, and how far that is from the limit."""
