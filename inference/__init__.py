"""One model's generation. Knows no network."""
