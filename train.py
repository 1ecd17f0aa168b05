"""Train an experiment: python train.py experiments/demo.py"""

import sys

from ignite_tasks.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
