"""Tests a checkpoint: `python src/eval.py ckpt_path=FILE [data.root=DIR] [key=value ...]`.

The task and the data have the settings of the checkpoint's run, and the command line overrides them.
"""

from omegaconf import DictConfig

from pointlight import runs


@runs.eval_main  # composes conf/eval.yaml with the checkpoint's config
def main(config: DictConfig) -> None:
    with runs.EvaluationSession(config) as session:
        data = runs.instantiate(config.data)
        session.prepare_data(data)

        task = session.build_task(data)  # with the checkpoint's weights
        callbacks = runs.instantiate_group(config, "callbacks")

        run_directory = session.open_directory()
        loggers = runs.instantiate_group(config, "logger", save_dir=run_directory)
        trainer = session.build_trainer(callbacks, loggers)

        trainer.test(task, datamodule=data, verbose=False)
        session.collect_test_metrics()
        session.write_metrics()


if __name__ == "__main__":
    main()
