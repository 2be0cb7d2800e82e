"""Reuses the caches of prompts that begin as earlier ones did."""
