progress:
  _target_: pointlight.callbacks.StepProgressBar
checkpoints:
  _target_: pointlight.callbacks.RunCheckpoint
  monitor: null # the validation metric that chooses best.ckpt
  mode: max
  every_minutes: 10
confusion:
  _target_: pointlight.callbacks.ConfusionMatrixLogger
clouds:
  _target_: pointlight.callbacks.PredictionVisualizer
precise_test: # acts on segmenters only; see task.precise
  _target_: pointlight.callbacks.PreciseTest
  cache_dir: null
instances: # acts on instance segmenters only
  _target_: pointlight.callbacks.InstanceSubmission
  always: false # true writes instances.zip for labelled test scenes too
timing:
  _target_: pointlight.callbacks.StepTimer
