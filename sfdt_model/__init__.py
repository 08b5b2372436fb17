"""The SFDT deepfake detector: trained, evaluated and applied on ffkit's faces."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ffkit.core.errors import FfkitError

from .libraries import TRAINING_LIBRARIES, get_install_instruction

if TYPE_CHECKING:
    from .evaluation.evaluator import Evaluation as Evaluation
    from .evaluation.evaluator import evaluate as evaluate
    from .evaluation.evaluator import evaluate_each as evaluate_each
    from .evaluation.evaluator import read_evaluation as read_evaluation
    from .evaluation.selection import select_test_faces as select_test_faces
    from .models.detector import build_model as build_model
    from .models.detector import to_input as to_input
    from .models.scoring import score_videos as score_videos
    from .nn.output import DetectorOutput as DetectorOutput
    from .prediction.batch import predict_all as predict_all
    from .prediction.calibration import calibrate as calibrate
    from .prediction.export import export_onnx as export_onnx
    from .prediction.onnx_detector import load_onnx as load_onnx
    from .prediction.predictor import predict as predict
    from .prediction.report import save_report as save_report
    from .prediction.results import Prediction as Prediction
    from .recipes import RECIPES as RECIPES
    from .recipes import Recipe as Recipe
    from .runs.loading import load_run as load_run
    from .runs.run import Run as Run
    from .scores.comparison import Comparison as Comparison
    from .scores.comparison import compare as compare
    from .scores.files import read_scores as read_scores
    from .scores.files import score_file as score_file
    from .scores.files import write_scores as write_scores
    from .scores.leakage_filter import score_unseen as score_unseen
    from .scores.summary import Summary as Summary
    from .scores.summary import VideoScores as VideoScores
    from .scores.summary import summarise as summarise
    from .settings import Compute as Compute
    from .settings import EvalSettings as EvalSettings
    from .settings import ModelSpec as ModelSpec
    from .settings import TrainSettings as TrainSettings
    from .training.train import train as train

# Each name is imported on first use, so that settings and scores work without torch.
_EXPORTS = {
    "settings": ("ModelSpec", "TrainSettings", "EvalSettings", "Compute"),
    "models.detector": ("build_model", "to_input"),
    "nn.output": ("DetectorOutput",),
    "recipes": ("RECIPES", "Recipe"),
    "training.train": ("train",),
    "runs.run": ("Run",),
    "runs.loading": ("load_run",),
    "scores.comparison": ("Comparison", "compare"),
    "scores.leakage_filter": ("score_unseen",),
    "evaluation.selection": ("select_test_faces",),
    "models.scoring": ("score_videos",),
    "scores.summary": ("VideoScores", "Summary", "summarise"),
    "scores.files": ("read_scores", "write_scores", "score_file"),
    "evaluation.evaluator": ("Evaluation", "evaluate", "evaluate_each", "read_evaluation"),
    "prediction.results": ("Prediction",),
    "prediction.predictor": ("predict",),
    "prediction.batch": ("predict_all",),
    "prediction.report": ("save_report",),
    "prediction.calibration": ("calibrate",),
    "prediction.export": ("export_onnx",),
    "prediction.onnx_detector": ("load_onnx",),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'sfdt_model' has no attribute {name!r}")
    try:
        return getattr(import_module(f"sfdt_model.{_MODULE_BY_NAME[name]}"), name)
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        if library not in (*TRAINING_LIBRARIES, "sklearn", "onnxscript"):
            raise
        raise FfkitError(
            f"This needs {library}, which is not installed. {get_install_instruction('train')}"
        ) from error
