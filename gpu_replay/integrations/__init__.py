"""The buffer among other libraries. Each module imports its own when it is used."""
