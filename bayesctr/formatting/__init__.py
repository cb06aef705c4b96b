"""Format results as text for the terminal."""
