# The checkpoint adds name, seed, data, model, task and trainer.precision.
defaults:
  - _self_
  - trainer: default
  - callbacks: eval

ckpt_path: null
run_dir: null # null is logs/<name>/eval_<time>
logger: null
