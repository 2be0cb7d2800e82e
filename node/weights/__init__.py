"""Where models' files are."""
