"""From a constraint to a finished model: `fit`, `frontier` and `finish`."""
