from .classifier import Classifier as Classifier
from .inference.prediction import predict as predict
from .launcher.api import RunResult as RunResult
from .launcher.api import run_experiment as run_experiment
from .training.custom_updater import UpdateContext as UpdateContext
