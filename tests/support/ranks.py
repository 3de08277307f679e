"""Plays an engine across two nodes, since vLLM's ray executor needs GPUs: `ranks DISK BUCKET ACCESS`.

It prints what a rank on the second node finds, before and after the engine readies that node.
"""

import asyncio
import json
import logging.config
import os
import sys
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.engines.protocol import EngineSetup
from airflow_provider_rayllm.engines.vllm.log import ErrorLog
from airflow_provider_rayllm.engines.vllm.nodes import OtherNodes
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.engine import EngineSettings


def in_bundle(group, index):
    return {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index, True)}


def look(model, adapter, logging_config):
    files = [
        Path(model, "model.safetensors"),
        Path(adapter, "adapter_model.safetensors"),
        Path(logging_config),
    ]
    found = [file.read_text() if file.exists() else None for file in files]
    if found[2]:
        logging.config.dictConfig(json.loads(found[2]))
        found[2] = "logging works"
    return found


class Engine:
    async def start(self, disk, bucket, access):
        os.environ.update(RAYLLM_CACHE=disk, RAY_TMPDIR=disk)
        return await asyncio.to_thread(self.launch, bucket, access)

    def launch(self, bucket, access):
        errors, adapter = ErrorLog(), local_model(f"{bucket}/adapter", access)
        rank = ray.remote(look).options(**in_bundle(ray.util.get_current_placement_group(), 1))
        paths = local_model(f"{bucket}/model", access), adapter, os.environ["VLLM_LOGGING_CONFIG_PATH"]
        before = ray.get(rank.remote(*paths))
        nodes = OtherNodes(EngineSetup(EngineSettings(model=f"{bucket}/model"), access, executor="ray"))
        nodes.copy_folder(errors.folder)
        nodes.copy_folder(Path(adapter))
        return before, ray.get(rank.remote(nodes.fetch_model(), *paths[1:]))


if __name__ == "__main__":
    ray.init("auto", log_to_driver=False)
    group = ray.util.placement_group([{"GPU": 1}] * 2, "STRICT_SPREAD")
    engine = ray.remote(Engine).options(**in_bundle(group, 0)).remote()
    print(json.dumps(ray.get(engine.start.remote(*sys.argv[1:3], Access.model_validate_json(sys.argv[3])))))
