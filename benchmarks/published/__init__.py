"""Published results, and the peers run side by side with alx at its defaults."""
