"""ringlet's own routes, which the command line and the viewer call.

- routes.py: health, the cluster's state, metrics, settings, the prefix cache, warm-up, shutdown
  and key rotation.
- model_routes.py: finding, planning, loading, unloading, pulling, updating and removing a model.
- request_routes.py: listing and cancelling requests.
- key_routes.py: adding, listing and revoking named API keys.
- cluster.py: the cluster's state as JSON.

Of `node.api` it imports `common`, and `openai` for the warm-up request.
"""
