"""Run this script to rewrite tests/fixtures/golden/ after an intended change to a model."""

import numpy as np
from conftest import GOLDEN_DIRECTORY, MODEL_FACTORIES, TinyNetwork

if __name__ == "__main__":
    GOLDEN_DIRECTORY.mkdir(exist_ok=True)
    for name in MODEL_FACTORIES:
        network = TinyNetwork(name)
        results = network.compute_results(network.build_model(), network.make_inputs("cpu"))
        np.savez_compressed(network.golden_path, **results)
