"""Keeps W&B, MLflow, Comet, Neptune and ClearML offline while a user's script is measured.

Each tracker logs to a private folder and is not simply disabled, so that a logged step still costs time. An argument
in the script overrides a tracker's variables, so the variables are backed by patches that apply when it is imported.

This file runs at the start of the user's Python, which may be as old as 3.8, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def variables(folder: str) -> dict[str, str]:
    """Return the environment variables that make every tracker log to `folder` and send no telemetry."""
    # Caches stay where they are, or each launch would download its data again.
    return {
        "WANDB_MODE": "offline",
        "WANDB_DIR": folder,
        "WANDB_DATA_DIR": folder,
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": os.path.join(folder, "mlruns"),
        "MLFLOW_REGISTRY_URI": os.path.join(folder, "mlruns"),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": os.path.join(folder, "comet"),
        "COMET_ERROR_TRACKING_ENABLE": "0",
        "NEPTUNE_MODE": "offline",
        "NEPTUNE_DATA_DIRECTORY": os.path.join(folder, "neptune"),
        "NEPTUNE_LOG_DIRECTORY": os.path.join(folder, "neptune"),
        "CLEARML_OFFLINE_MODE": "1",
    }


def set_variables(folder: str) -> None:
    """Create `folder`, and set `variables` for this process and its children. A tracker that is off stays off."""
    os.makedirs(folder, exist_ok=True)
    for name, value in variables(folder).items():
        if os.environ.get(name) not in ("disabled", "debug"):
            os.environ[name] = value


def patches(folder: str) -> dict[str, Callable[[ModuleType], None]]:
    """Return what makes each of the trackers' modules log to `folder`, whatever the script asks for."""

    def patch(module: ModuleType) -> None:
        from contextlib import suppress

        # Another version of the tracker may lack what a patch expects. The variables still apply to it.
        with suppress(Exception):
            _PATCHES[module.__name__](module, folder)

    return dict.fromkeys(_PATCHES, patch)


def _wrap(owner: Any, name: str, call: Callable[..., Any]) -> None:
    """Route calls of `owner.name`, if it exists, to `call(original, *arguments, **options)`."""
    from functools import wraps

    if owner is not None and (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, wraps(original)(lambda *arguments, **options: call(original, *arguments, **options)))


def _override(owner: Any, name: str, choose: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Make `owner.name` use the arguments that `choose` returns when it is shown the caller's, by name."""
    from inspect import signature

    def call(original: Any, /, *arguments: Any, **options: Any) -> Any:
        try:
            bound = signature(original).bind(*arguments, **options)
        except TypeError:  # A decorator may accept names that the signature does not show.
            return original(*arguments, **options)
        bound.apply_defaults()
        bound.arguments.update(choose(bound.arguments))
        # Both `args` and `kwargs` leave out the names that this version of the function does not take.
        return original(*bound.args, **bound.kwargs)

    _wrap(owner, name, call)


def _do_nothing(*arguments: object, **options: object) -> None:
    return None


def _wandb_init(module: Any, folder: str) -> None:
    def choose(given: dict[str, Any]) -> dict[str, Any]:
        settings = given.get("settings")
        in_settings = settings.get("mode") if isinstance(settings, dict) else getattr(settings, "mode", None)
        modes = [given["mode"]] if given.get("mode") else [in_settings, os.environ.get("WANDB_MODE")]
        # An offline run left in the script's own folder would be uploaded by `wandb sync --sync-all`.
        return {"mode": "disabled" if "disabled" in modes else "offline", "dir": folder}

    _override(module, "init", choose)


def _wandb_login(module: Any, folder: str) -> None:
    from inspect import signature

    def login(original: Any, /, *arguments: Any, **options: Any) -> bool:
        # The real function rewrites ~/.netrc. Downloads still need the key, and they read it from the environment.
        given = signature(original).bind(*arguments, **options).arguments
        names = {"key": "WANDB_API_KEY", "host": "WANDB_BASE_URL"}
        os.environ.update({variable: given[name] for name, variable in names.items() if given.get(name)})
        return True

    _wrap(module, "login", login)


def _wandb_run(module: Any, folder: str) -> None:
    def use_artifact(original: Any, run: Any, artifact_or_name: Any, type: Any = None, *_: Any, **__: Any) -> Any:
        # An offline run refuses to fetch an artifact. The public API fetches it without opening a run.
        if not isinstance(artifact_or_name, str):
            return artifact_or_name
        place = {name: getattr(run, name) for name in ("entity", "project") if getattr(run, name)}
        return sys.modules["wandb"].Api(place).artifact(artifact_or_name, type)

    _wrap(module.Run, "use_artifact", use_artifact)
    _wrap(module.Run, "link_artifact", _do_nothing)


def _wandb_artifact(module: Any, folder: str) -> None:
    # Offline there is no upload to wait for, and the real method raises an error.
    _wrap(module.Artifact, "wait", lambda original, artifact, *_, **__: artifact)


def _mlflow_uris(module: Any, folder: str) -> None:
    for name in ("get_tracking_uri", "_resolve_tracking_uri", "_resolve_registry_uri"):
        _wrap(module, name, lambda *_, **__: variables(folder)["MLFLOW_TRACKING_URI"])


def _mlflow_store(module: Any, folder: str) -> None:
    """Make the empty private store accept the ids of experiments and runs that exist on the user's server."""
    from pathlib import Path

    def get_experiment(original: Any, store: Any, experiment_id: str | None) -> Any:
        if experiment_id and not store._has_experiment(experiment_id):
            store._create_experiment_with_id(f"experiment {experiment_id}", experiment_id, None, None)
        return original(store, experiment_id)

    def get_run(original: Any, store: Any, run_id: str) -> Any:
        if store._find_run_root(run_id)[1] is None:
            active = sys.modules["mlflow.tracking.fluent"]._active_experiment_id
            new_id = store.create_run(active, "", 0, [], None).info.run_id
            description = Path(store._find_run_root(new_id)[1], "meta.yaml")
            description.write_text(description.read_text().replace(new_id, run_id))
            description.parent.rename(description.parent.with_name(run_id))
        return original(store, run_id)

    _override(module.FileStore, "create_experiment", lambda given: {"artifact_location": None})
    if all(hasattr(module.FileStore, name) for name in ("_has_experiment", "_create_experiment_with_id")):
        _wrap(module.FileStore, "get_experiment", get_experiment)
    if hasattr(module.FileStore, "_find_run_root"):
        _wrap(module.FileStore, "get_run", get_run)


def _comet(module: Any, folder: str) -> None:
    from inspect import signature

    offline = module.OfflineExperiment
    accepted = signature(offline.__init__).parameters.keys() - {"self", "api_key", "kwargs"}

    def replace(class_name: str) -> None:
        online = getattr(module, class_name)

        def initialize(*arguments: Any, **options: Any) -> None:
            given = {**signature(online.__init__).bind(*arguments, **options).arguments, **options}
            offline.__init__(arguments[0], **{name: given[name] for name in accepted & given.keys()})

        substitute = type(class_name, (offline,), {"__init__": initialize, "__module__": online.__module__})
        # Comet's own integrations hold the class too, and open experiments with it.
        for name, holder in list(sys.modules.items()):
            if name.split(".")[0] == "comet_ml" and online is getattr(holder, "__dict__", {}).get(class_name):
                setattr(holder, class_name, substitute)

    _override(module, "start", lambda given: {"online": False})
    _override(offline, "__init__", lambda given: {"offline_directory": variables(folder)["COMET_OFFLINE_DIRECTORY"]})
    _wrap(offline, "log_artifact", _do_nothing)
    # These check the key with the server and save it in ~/.comet.config.
    _wrap(module, "login", _do_nothing)
    _wrap(module, "init", _do_nothing)
    replace("Experiment")
    replace("ExistingExperiment")


def _neptune(module: Any, folder: str) -> None:
    def unless_harmless(**forced: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        harmless = ("read-only", "debug", "disabled")
        return lambda given: {} if (given.get("mode") or os.environ.get("NEPTUNE_MODE")) in harmless else forced

    # An offline run cannot resume another.
    _override(module.Run, "__init__", unless_harmless(mode="offline", with_id=None, log_directory=None))
    # Only runs have an offline mode. The "debug" mode keeps everything in memory.
    in_memory = unless_harmless(mode="debug", with_id=None, key="OFFLINE", model="OFFLINE")
    for name in ("Model", "ModelVersion", "Project"):
        _override(getattr(module, name, None), "__init__", in_memory)


def _neptune_fields(module: Any, folder: str) -> None:
    """Let an offline run tell its id and name, which scripts often ask for in order to name a checkpoint."""

    def get(original: Any, run: Any, path: str) -> Any:
        field = original(run, path)
        if getattr(run, "_mode", None) == "offline" and path in ("sys/id", "sys/name"):
            field.fetch = lambda *_, **__: "OFFLINE"
        return field

    def sync(original: Any, run: Any, **options: Any) -> Any:
        return None if getattr(run, "_mode", None) == "offline" else original(run, **options)

    _wrap(module.Run, "__getitem__", get)
    _wrap(module.Run, "sync", sync)


def _clearml_folder(module: Any, folder: str) -> None:
    _wrap(module, "get_offline_dir", lambda original, task_id=None: module.Path(folder, "clearml", task_id or ""))


def _clearml(module: Any, folder: str) -> None:
    module.Task.set_offline(True)
    module.Task.set_offline = _do_nothing
    # The real method ends the script and queues it on another machine.
    _wrap(module.Task, "execute_remotely", _do_nothing)
    # Saving weights reads this property, which raises an error offline in ClearML 2.1.
    module.OutputModel.published = False


# A function is patched in the module that defines it, so that every `from ... import` gets the patched one.
_PATCHES: dict[str, Callable[[Any, str], None]] = {
    "wandb.sdk.wandb_init": _wandb_init,
    "wandb.sdk.wandb_login": _wandb_login,
    "wandb.sdk.wandb_run": _wandb_run,
    "wandb.sdk.artifacts.artifact": _wandb_artifact,
    "mlflow.tracking._tracking_service.utils": _mlflow_uris,
    "mlflow.tracking._model_registry.utils": _mlflow_uris,
    "mlflow.store.tracking.file_store": _mlflow_store,
    "comet_ml": _comet,
    "neptune": _neptune,
    "neptune.metadata_containers.run": _neptune_fields,
    "neptune_scale": _neptune,
    "clearml.config": _clearml_folder,
    "clearml": _clearml,
}
