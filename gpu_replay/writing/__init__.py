"""From a write to checked values, and the rows that a backend puts them in."""
