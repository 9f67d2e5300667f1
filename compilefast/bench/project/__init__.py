"""For compilefast's contributors: its own targets, exact counts and published pages."""
