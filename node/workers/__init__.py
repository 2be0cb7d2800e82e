"""The parts of models that run on this node.

- stage: one stage held here, from its lease through loading to its release.
- stage_manager: all of those stages, their leases, and the calls that reach them.
- pipeline: one pipeline whose head is here: its requests, and its phases.
- engine_runner: loads such a pipeline's stages, and runs its engine.
- retirement: decides when such a pipeline ends.
- pipeline_manager: all of those pipelines, and the calls that reach them.
- prefill_pipeline: a pipeline that only computes long prompts, for one of those.
- adapters: the LoRA adapters that a pipeline has loaded, and each stage's part of them.
- disk_tier: the prefix cache's disk tier, across nodes.
- health_monitor: what this node publishes about its own load and condition.
- standby: readies a node that holds no stage to replace one that is lost.
- tensor: the ranks of tensor-parallel groups, each in a child process.

It may import inference, node.base, node.cluster, node.settings, node.models and node.memory.
"""
