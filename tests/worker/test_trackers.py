"""Trackers stay offline. The fakes have the real libraries' modules, signatures and order of precedence."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from textwrap import dedent

import pytest

from factorbench.worker.hook.startup import _factorbench_trackers as trackers
from factorbench.worker.hook.startup._factorbench_imports import after_import

FAKES = {
    "wandb/__init__.py": """
        from .sdk.wandb_init import init
        from .sdk.wandb_login import login
        from .sdk.artifacts.artifact import Artifact
        from types import SimpleNamespace as Settings
        class Api:
            def __init__(self, overrides): self.overrides = overrides
            def artifact(self, name, type=None): return f"{self.overrides['project']}/{name}"
    """,
    "wandb/sdk/wandb_init.py": """
        import os
        from .wandb_run import Run
        def init(entity=None, project=None, dir=None, mode=None, settings=None):
            mode = mode or getattr(settings, "mode", None) or os.getenv("WANDB_MODE", "online")
            return Run(entity=entity, project=project, mode=mode, dir=dir or os.getenv("WANDB_DIR"))
    """,
    "wandb/sdk/wandb_login.py": "def login(key=None, relogin=None, host=None): open('.netrc', 'w').close()",
    "wandb/sdk/wandb_run.py": """
        from types import SimpleNamespace
        class Run(SimpleNamespace):
            def use_artifact(self, artifact_or_name, type=None): raise TypeError("Cannot use artifact when offline.")
            def link_artifact(self, artifact, target_path): raise NotImplementedError
    """,
    "wandb/sdk/artifacts/artifact.py": """
        class Artifact:
            def wait(self, timeout=None): raise ValueError("used while in offline mode")
    """,
    "mlflow/__init__.py": """
        from .tracking import fluent
        from .tracking._tracking_service.utils import _resolve_tracking_uri, set_tracking_uri
        from .tracking._model_registry.utils import _resolve_registry_uri
        from .store.tracking.file_store import FileStore
        class MlflowClient:
            def __init__(self, tracking_uri=None, registry_uri=None):
                self.tracking_uri = _resolve_tracking_uri(tracking_uri)
                self.mode = "online" if "://" in self.tracking_uri + _resolve_registry_uri(registry_uri) else "offline"
    """,
    "mlflow/tracking/fluent.py": "_active_experiment_id = '42'",
    "mlflow/tracking/_tracking_service/utils.py": """
        import os
        def set_tracking_uri(uri): os.environ["MLFLOW_TRACKING_URI"] = uri
        def get_tracking_uri(): return os.environ["MLFLOW_TRACKING_URI"]
        def _resolve_tracking_uri(tracking_uri=None): return tracking_uri or get_tracking_uri()
    """,
    "mlflow/tracking/_model_registry/utils.py": """
        import os
        def _resolve_registry_uri(registry_uri=None): return registry_uri or os.getenv("MLFLOW_REGISTRY_URI", "")
    """,
    "mlflow/store/tracking/file_store.py": """
        from pathlib import Path
        from types import SimpleNamespace
        class FileStore:
            def create_experiment(self, name, artifact_location=None, tags=None): return artifact_location
            def _has_experiment(self, experiment_id): return Path(experiment_id).is_dir()
            def _create_experiment_with_id(self, name, experiment_id, artifact_uri, tags): Path(experiment_id).mkdir()
            def get_experiment(self, experiment_id): return Path(experiment_id).resolve(strict=True)
            def _find_run_root(self, run_uuid): return None, next(Path().glob(f"*/{run_uuid}"), None)
            def get_run(self, run_id): return (self._find_run_root(run_id)[1] / "meta.yaml").read_text()
            def create_run(self, experiment_id, user_id, start_time, tags, run_name):
                (run := self.get_experiment(experiment_id) / "fresh").mkdir()
                (run / "meta.yaml").write_text(f"run_id: fresh in {experiment_id}")
                return SimpleNamespace(info=SimpleNamespace(run_id="fresh"))
    """,
    "comet_ml/__init__.py": """
        import os
        from ._online import ExistingExperiment, Experiment
        from . import mlflow_logger
        class OfflineExperiment:
            mode = "offline"
            def __init__(self, project_name=None, offline_directory=None, api_key=None, **kwargs):
                self.project_name, self.offline_directory = project_name, offline_directory
            def log_artifact(self, artifact): raise NotImplementedError
        def start(api_key=None, online=None):
            online = os.getenv("COMET_START_ONLINE") != "0" if online is None else online
            return Experiment(api_key) if online else OfflineExperiment()
        def login(**settings): open(".comet.config", "w").close()
    """,
    "comet_ml/_online.py": """
        class Experiment:
            mode = "online"
            def __init__(self, api_key=None, project_name=None, optimizer_data=None): pass
        class ExistingExperiment(Experiment):
            def __init__(self, api_key=None, previous_experiment=None, **kwargs): pass
    """,
    "comet_ml/mlflow_logger.py": "from ._online import Experiment",
    "neptune/__init__.py": """
        import os
        from .metadata_containers.run import Run
        init_run = Run
        class Project:
            def __init__(self, project=None, *, mode=None):
                self.mode = mode or os.getenv("NEPTUNE_MODE")
                assert self.mode != "offline", "Project can't be initialized in OFFLINE mode"
    """,
    "neptune/metadata_containers/run.py": """
        import os
        from types import SimpleNamespace
        class Run:
            def __init__(self, with_id=None, *, mode=None, **kwargs):
                self._mode = mode or os.getenv("NEPTUNE_MODE", "async")
                self.mode = self._mode.replace("async", "online")
                assert not kwargs and not (with_id and self._mode == "offline")
            def __getitem__(self, path): return SimpleNamespace(fetch=self.sync)
            def sync(self, *, wait=True):
                assert self._mode != "offline", "cannot fetch"
                return "fetched"
    """,
    "neptune_scale/__init__.py": """
        import os
        class Run:
            def __init__(self, *, mode=None, log_directory=None):
                self.mode = (mode or os.getenv("NEPTUNE_MODE", "async")).replace("async", "online")
    """,
    "clearml/__init__.py": """
        import os, sys
        from .config import get_offline_dir
        class Task:
            mode = "offline" if os.getenv("CLEARML_OFFLINE_MODE") == "1" else "online"
            @classmethod
            def set_offline(cls, offline_mode=False): cls.mode = "offline" if offline_mode else "online"
            @classmethod
            def init(cls): return cls()
            def execute_remotely(self, queue_name=None): sys.exit(0)
        class OutputModel:
            published = property(lambda model: model.locked)
    """,
    "clearml/config.py": """
        from pathlib import Path
        def get_offline_dir(task_id=None): return Path("~/.clearml/cache/offline", task_id)
    """,
}
DEFAULT_SCRIPTS = [
    "import wandb; run = wandb.init()",
    "import mlflow; run = mlflow.MlflowClient()",
    "import comet_ml; run = comet_ml.start()",
    "import neptune; run = neptune.init_run()",
    "import neptune_scale; run = neptune_scale.Run()",
    "import clearml; run = clearml.Task.init()",
]
INSISTING_SCRIPTS = [
    "from wandb import init; run = init(None, 'project', '.', 'online')",
    "import wandb; run = wandb.init(settings=wandb.Settings(mode='online'))",
    "os.environ['WANDB_MODE'] = 'online'; import wandb; run = wandb.init()",
    "import mlflow; mlflow.set_tracking_uri('http://server'); run = mlflow.MlflowClient()",
    "import mlflow; run = mlflow.MlflowClient(tracking_uri='http://server')",
    "import mlflow; run = mlflow.MlflowClient(registry_uri='http://server')",
    "import comet_ml; run = comet_ml.start(online=True)",
    "from comet_ml import Experiment; run = Experiment(api_key='key', optimizer_data={})",
    "import comet_ml; run = comet_ml.ExistingExperiment('key', 'previous')",
    "import comet_ml; run = comet_ml.mlflow_logger.Experiment()",
    "import neptune; run = neptune.init_run('RUN-1', mode='async')",
    "import neptune_scale; run = neptune_scale.Run(mode='async')",
    "from clearml import Task; Task.set_offline(False); run = Task.init()",
    "os.environ['CLEARML_OFFLINE_MODE'] = '0'; from clearml import Task; run = Task.init()",
]


def write(folder, sources):
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(source))
    return folder


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Return a function that runs a script here as a fresh Python would, and returns the script's variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(write(tmp_path / "site", FAKES))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(script, *, variables=True, hook=True):
        environment = {"MLFLOW_TRACKING_URI": "http://server", "WANDB_MODE": "online"}
        libraries = {name.split("/")[0] for name in FAKES}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment | (trackers.variables("private") if variables else {}))
            patch.setattr(sys, "meta_path", list(sys.meta_path))
            if hook:
                after_import(trackers.patches("private"))
            try:
                exec(dedent(script), names := {"os": os})
            finally:
                for name in [name for name in sys.modules if name.split(".")[0] in libraries]:
                    del sys.modules[name]
        return names

    return run


@pytest.mark.parametrize("script", DEFAULT_SCRIPTS)
def test_the_variables_alone_keep_a_script_with_default_settings_offline(python, script):
    assert python(script, variables=False, hook=False)["run"].mode == "online"
    assert python(script, hook=False)["run"].mode == "offline"


@pytest.mark.parametrize("script", INSISTING_SCRIPTS)
def test_the_hook_keeps_a_script_offline_that_overrides_the_variables(python, script):
    assert python(script, hook=False)["run"].mode == "online"
    assert python(script)["run"].mode == "offline"


@pytest.mark.parametrize(
    ("script", "mode"),
    [
        ("import wandb; run = wandb.init(mode='disabled')", "disabled"),
        ("import wandb; run = wandb.init(settings={'mode': 'disabled'})", "disabled"),
        ("os.environ['WANDB_MODE'] = 'disabled'; import wandb; run = wandb.init()", "disabled"),
        ("import neptune_scale; run = neptune_scale.Run(mode='disabled')", "disabled"),
        ("import neptune; run = neptune.init_run('RUN-1', mode='read-only')", "read-only"),
    ],
)
def test_a_mode_that_opens_no_run_is_kept(python, script, mode):
    assert python(script)["run"].mode == mode


@pytest.mark.parametrize(
    "script",
    [
        "import wandb; place = wandb.init(dir='mine').dir",
        "import mlflow; place = mlflow.MlflowClient('sqlite:///mine.db').tracking_uri",
        "import comet_ml; place = comet_ml.OfflineExperiment(offline_directory='mine').offline_directory",
        "import clearml; place = clearml.get_offline_dir(task_id='task')",
    ],
)
def test_offline_runs_are_written_to_the_private_folder(python, script):
    assert Path(python(script)["place"]).parts[0] == "private"


def test_logging_in_saves_no_key_and_a_wandb_artifact_can_still_be_fetched(python, tmp_path):
    names = python("""
        import comet_ml, wandb
        comet_ml.login(api_key="secret")
        logged_in, key = wandb.login("secret"), os.environ["WANDB_API_KEY"]
        artifact = wandb.init(project="cats").use_artifact("photos:latest", type="dataset")
    """)
    assert (names["logged_in"], names["key"], names["artifact"]) == (True, "secret", "cats/photos:latest")
    assert os.listdir(tmp_path) == ["site"]


@pytest.mark.parametrize(
    "script",
    [
        "import wandb; wandb.init().link_artifact(wandb.Artifact().wait(), 'registry')",
        "import comet_ml; comet_ml.start().log_artifact(None)",
        "import neptune; neptune.Project()",
        "import neptune; run = neptune.init_run(); run.sync(); run['sys/id'].fetch()",
        "import clearml; clearml.Task.init().execute_remotely('queue')",
        "import clearml; clearml.OutputModel().published",
    ],
)
def test_a_call_that_would_end_an_offline_script_succeeds(python, script):
    with pytest.raises((ValueError, NotImplementedError, AssertionError, AttributeError, SystemExit)):
        python(script, hook=False)
    python(script)


def test_mlflow_resumes_a_run_that_only_the_server_knows_and_uploads_no_artifacts(python):
    names = python("""
        import mlflow
        run = mlflow.FileStore().get_run("abc")
        location = mlflow.FileStore().create_experiment("name", "s3://bucket")
    """)
    assert (names["run"], names["location"]) == ("run_id: abc in 42", None)


def test_a_subclass_of_comets_experiment_is_offline_and_keeps_its_positional_arguments(python):
    run = python("import comet_ml\nclass Mine(comet_ml.Experiment): pass\nrun = Mine('key', 'cats')")["run"]
    assert (type(run).__name__, run.mode, run.project_name) == ("Mine", "offline", "cats")


def test_a_version_that_lacks_everything_that_is_patched_still_imports(python, tmp_path):
    write(tmp_path / "site", dict.fromkeys(FAKES, ""))
    python("\n".join(f"import {name[:-3].replace('/', '.').removesuffix('.__init__')}" for name in FAKES))


def test_a_tracker_that_is_not_installed_is_still_reported_as_missing(python, tmp_path):
    (tmp_path / "site/wandb/sdk/wandb_login.py").unlink()
    with pytest.raises(ModuleNotFoundError, match="wandb_login"):
        python("import wandb")


def test_a_tracker_that_was_imported_before_the_hook_is_patched(python):
    script = f"import neptune, {trackers.__name__} as hook, {after_import.__module__} as imports; "
    script += "imports.after_import(hook.patches('private')); run = neptune.Run(mode='async')"
    assert python(script, hook=False)["run"].mode == "offline"


def test_a_tracker_in_a_zip_file_is_patched(python, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as packed:
        packed.writestr("neptune_scale.py", dedent(FAKES["neptune_scale/__init__.py"]))
    monkeypatch.syspath_prepend(tmp_path / "packed.zip")
    assert python("import neptune_scale; run = neptune_scale.Run(mode='async')")["run"].mode == "offline"


def test_the_module_parses_as_python_3_8_and_installing_it_imports_nothing_more():
    path = Path(trackers.__file__)
    for source in path.parent.glob("*.py"):
        ast.parse(source.read_text(), feature_version=(3, 8))
    script = f"""
        import __future__, os, sys
        before = set(sys.modules)
        import {path.stem} as hook
        from _factorbench_imports import after_import
        after_import(hook.patches("private"))
        print(*set(sys.modules) - before)
    """
    loaded = subprocess.check_output([sys.executable, "-S", "-c", dedent(script)], cwd=path.parent, text=True)
    assert sorted(loaded.split()) == ["_factorbench_imports", path.stem]
