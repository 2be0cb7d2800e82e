"""Each API's JSON to a Request, and events back to its JSON. No I/O."""
