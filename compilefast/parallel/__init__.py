"""One call on several ranks: the splits, which are graph passes, and what the ranks say to each other."""
