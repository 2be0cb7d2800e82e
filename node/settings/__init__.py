"""Per-model settings, profiles, pins and aliases: what they are, and their file."""
