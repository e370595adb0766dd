"""Reports as text for a person."""
