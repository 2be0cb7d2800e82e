"""Why a node does not show up, or is slow."""
