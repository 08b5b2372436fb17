"""Starting from another run's best weights."""

from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.system.files import expand_user_path
from sfdt_model.runs.records import BEST_FILENAME, create_untrusted_code_error, read_record
from sfdt_model.settings import DEFAULT_TRAINING, TrainSettings


def resolve_parent_run(settings: TrainSettings) -> TrainSettings:
    """If `init` names a run, record it as `parent_run`, and adopt its model and the source of its frozen weights."""
    if not settings.parent_run and not _is_run_directory(settings.init):
        return settings
    directory = expand_user_path(settings.parent_run or settings.init).absolute()
    parent = read_record(directory).settings
    if not (directory / BEST_FILENAME).is_file():
        raise InputError(f'`init="{directory}"` has no {BEST_FILENAME} yet. Resume its training first.')
    model = settings.model
    if parent.model.is_user_code:
        if not model.is_user_code:
            raise create_untrusted_code_error(directory, parent.model.name)
        model = replace(model, arguments=model.arguments or parent.model.arguments)
    elif model in (DEFAULT_TRAINING.model, parent.model):
        model = parent.model
    else:
        raise InputError(f'`init="{directory}"` is a run of {parent.model}, not of {model}. Omit `model`.')
    init = parent.init if model.transformer else "random"  # the checkpoint has all other weights
    return replace(settings, model=model, init=init, parent_run=str(directory))


def _is_run_directory(init: str) -> bool:
    return init not in ("auto", "random", "imagenet") and expand_user_path(init).is_dir()
