"""Task sequences: the standard ones, and those that users define."""
