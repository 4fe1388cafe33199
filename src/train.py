"""Trains an experiment and tests it: `python src/train.py experiment=NAME [key=value ...]`.

`pointlight train`, `pointlight.train(config)` and the trials of a sweep all run this file.
"""

from omegaconf import DictConfig

from pointlight import runs


@runs.train_main  # `hydra.main` on conf/train.yaml, or on the stored config with `resume=RUN`
def main(config: DictConfig) -> None:
    # The session seeds the generators, starts the other ranks and locks the run directory.
    with runs.TrainingSession(config) as session:
        data = runs.instantiate(config.data)
        session.prepare_data(data)

        # Instantiates `config.task`, with `info=data.describe()` if it takes that, and loads `weights=`.
        task = session.build_task(data)
        callbacks = runs.instantiate_group(config, "callbacks")

        # The directory is created only now, so that a refused setting leaves nothing behind.
        run_directory = session.open_directory()
        loggers = runs.instantiate_group(config, "logger", save_dir=run_directory)

        # `lightning.Trainer(**config.trainer)`, whose checkpoints also hold the config.
        trainer = session.build_trainer(callbacks, loggers)

        trainer.fit(task, datamodule=data, ckpt_path=session.resume_path, weights_only=True)
        session.collect_training_metrics()

        if config.test and runs.is_testable(task, data):
            session.load_weights_for_test(task)  # those of best.ckpt, or else of last.ckpt
            trainer.test(task, datamodule=data, verbose=False)
            session.collect_test_metrics()

        session.write_metrics()


if __name__ == "__main__":
    main()
