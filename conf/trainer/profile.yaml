# @package _global_
# trainer=profile also records a few steps, as trace.json and profile.txt in the run directory.
defaults:
  - default@trainer

callbacks:
  trace:
    _target_: pointlight.callbacks.TraceProfiler
    start: 20
    steps: 3
