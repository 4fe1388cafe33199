progress:
  _target_: pointlight.callbacks.StepProgressBar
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
