"""What a recording depends on, and the checks that it still stands for a call."""
