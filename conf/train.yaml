defaults:
  - _self_
  - data: null
  - model: null
  - task: null
  - trainer: default
  - callbacks: default
  - logger: default
  - experiment: null
  - sweep: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

name: ${groups.experiment} # `groups` holds the options chosen for the groups above
seed: 0
run_dir: null # null is logs/<name>/<time>
resume: null # a run directory or checkpoint to continue, with its own settings
ckpt_path: null # a checkpoint to continue in a new directory, with the settings of this command
weights: null # a checkpoint whose weights start a new run
test: true # test when training ends

hydra:
  job:
    name: pointlight
  help:
    template: |
      Train an experiment and test it: pointlight train experiment=NAME [key=value ...]

        data.root=DIR      the data set
        run_dir=DIR        where the run goes
        resume=RUN         continue a run
        weights=CKPT       start from these weights
        trainer.NAME=...   any argument of Lightning's Trainer
        +key=value         a key that the config lacks
        --cfg job          print every setting, and run nothing
        -m key=a,b         sweep
        --hydra-help       Hydra's other options

      Choose among these with GROUP=NAME:

      $APP_CONFIG_GROUPS
  output_subdir: null
  run:
    dir: . # the run creates its own directory, after its settings have been checked
  sweep:
    dir: logs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f} # or run_dir
  callbacks:
    sweep:
      _target_: pointlight.runs.sweep.SweepStartCallback
