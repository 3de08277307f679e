"""What the tests change in every Python process. Python runs this file when its folder is on PYTHONPATH."""

import functools
import gc
import os
import sys
from importlib.machinery import SourceFileLoader

PACKAGE = "airflow_provider_rayllm"
SLOW_TO_IMPORT = {"airflow", "ray", "torch", "transformers", "vllm"}


@functools.cache
def or_the_fake(create_engine):
    def choose(setup):
        if not os.path.exists(os.path.join(setup.settings.model, "behaviour.fake")):
            return create_engine(setup)
        from tests.support.fake_engine import FakeEngine

        return FakeEngine(setup)

    return choose


def here_on_a_cpu(run_in_subprocess):
    """vLLM inspects a model in a new process, which imports vLLM again, only to leave CUDA untouched."""

    def run(function):
        from vllm.platforms import current_platform

        return function() if current_platform.is_cpu() else run_in_subprocess(function)

    return run


def patch(name, module):
    if name == "vllm.model_executor.models.registry":
        module._run_in_subprocess = here_on_a_cpu(module._run_in_subprocess)
    elif name.partition(".")[0] == PACKAGE:
        found = vars(module).get("create_engine")
        if found and found.__module__.startswith(PACKAGE):
            module.create_engine = or_the_fake(found)


def exec_module(loader, module, run=SourceFileLoader.exec_module):
    name = module.__name__
    # These imports make millions of objects and hardly any garbage.
    if pauses := gc.isenabled() and name.partition(".")[0] in SLOW_TO_IMPORT:
        gc.disable()
    try:
        run(loader, module)
    finally:
        if pauses:
            gc.enable()
    patch(name, module)


SourceFileLoader.exec_module = exec_module
for imported in list(sys.modules.items()):
    patch(*imported)
