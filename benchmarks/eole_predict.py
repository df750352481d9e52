"""Takes the options of `eole predict`, and runs in eole's environment.

For each line of its input it answers the whole source file again, and prints how many replies it wrote.
"""

import sys
from argparse import ArgumentParser

from eole.bin.run.predict import Predict
from eole.inference_engine import InferenceEnginePY

if __name__ == "__main__":
    parser = ArgumentParser()
    Predict.add_args(parser)
    engine = InferenceEnginePY(Predict.build_config(parser.parse_args()))
    for _ in sys.stdin:
        print(len(engine.infer_file()[2]), flush=True)
