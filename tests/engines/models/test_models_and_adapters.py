import asyncio
import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from airflow_provider_rayllm import LoRAConfig
from airflow_provider_rayllm.engines.models import identity
from airflow_provider_rayllm.engines.models.adapters import AdapterLoader, inspect_adapters
from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.engines.models.identity import identify
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.inference import InferenceSpec
from tests.support.http_server import serve

LAYER = "model.layers.0.self_attn.q_proj"
COMMIT = "a" * 40


def write_tokenizer(folder, *added):
    tokens = [{"content": word, "id": 2 + index} for index, word in enumerate(added)]
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": {"a": 0, "b": 1}}, "added_tokens": tokens})
    )


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    write_tokenizer(folder)
    save_file({f"{LAYER}.weight": np.zeros((12, 10), np.float32)}, folder / "model.safetensors")
    return folder


def make_adapter(folder, *, layer=LAYER, width=10, rank=4, fill=1, **config):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 8, "target_modules": ["q_proj"], **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": (rank, width), "B": (12, rank)}
    tensors = {
        f"base_model.model.{layer}.lora_{half}.weight": np.full(shapes[half], fill, "f") for half in "AB"
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def load(model, name, *, access=None, vllm_kwargs=None, **config):
    spec = InferenceSpec(
        model=str(model),
        input_column="q",
        lora_config=LoRAConfig(column="a", **config),
        vllm_kwargs=vllm_kwargs,
    )
    return asyncio.run(AdapterLoader(spec.lora_config, spec, access or Access(), None, 8).load(str(name)))


def fingerprint(folder):
    return identify(str(folder), Access()).fingerprint


def test_a_folder_keeps_its_identity_when_it_is_copied_or_gains_notes(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    os.utime(copy / "model.safetensors", (1, 1))
    for name in ("README.md", "optimizer.pt", "trainer_state.json"):
        (copy / name).write_text("notes")
    assert fingerprint(copy) == fingerprint(model)
    (copy / "chat_template.jinja").write_text("other")
    assert fingerprint(copy) != fingerprint(model)


def test_a_change_to_one_small_tensor_of_a_large_file_is_noticed(model, monkeypatch):
    monkeypatch.setattr(identity, "_READ_WHOLE_BYTES", 0)
    monkeypatch.setattr(identity, "_EVEN_SAMPLES", 2)
    found = set()
    for value in (0, 1):
        tensors = {"a": np.zeros(9000, "f"), "b": np.full(4, value, "f"), "c": np.zeros(90000, "f")}
        save_file(tensors, model / "model.safetensors")
        found.add(fingerprint(model))
    assert len(found) == 2


def test_a_folder_that_vllm_could_not_load_is_refused_before_it_starts(job):
    job.write(1)
    assert "no tokenizer at /no/such" in job.fail(vllm_kwargs={"tokenizer": "/no/such"}).error
    (job.model.folder / "config.json").rename(job.model.folder / "notes.json")
    assert "it has no config.json" in job.fail().error
    assert job.model.starts() == 0
    with pytest.raises(ConfigError, match="Every node needs it"):
        local_model(str(job.folder / "only on the head"), Access())


def test_a_missing_model_folder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="There is no model at"):
        fingerprint(tmp_path / "absent")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, with one gated adapter."""
    from huggingface_hub import constants

    files = {file.name: file.read_bytes() for file in make_adapter(tmp_path / "on-the-hub").iterdir()}

    def reply(request):
        path = request.path.partition("?")[0]
        if path == "/api/models/acme/gated":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return 200, {"id": "acme/gated", "sha": COMMIT, "gated": "manual", "siblings": siblings}
        if "acme/gated" not in path:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if request.headers["Authorization"] != "Bearer hf_right":
            return 403, {}, {"X-Error-Code": "GatedRepo"}
        data = files.get(path.rpartition("/")[2], b"")
        return (
            200,
            data,
            {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT, "Content-Length": len(data)},
        )

    with serve(reply) as server:
        url = f"http://127.0.0.1:{server.port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        server.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield server


@pytest.mark.slow
def test_the_hub_gives_a_gated_adapter_for_the_token_and_its_cache_serves_offline(model, hub):
    with pytest.raises(ConfigError, match=r"is gated.*hf_conn_id"):
        identify("acme/gated", Access(secrets=Secrets(hf_token="hf_wrong")))
    with pytest.raises(RowError, match="neither a local folder nor on the Hugging Face hub"):
        load(model, "acme/absent")
    access = Access(secrets=Secrets(hf_token="hf_right"))
    online = identify("acme/gated", access)
    assert online.revision == COMMIT
    assert Path(load(model, "acme/gated", access=access).folder, "adapter_model.safetensors").exists()
    hub.go_offline()
    assert identify("acme/gated", Access()) == online


@pytest.mark.slow
def test_s3_weights_are_downloaded_once_and_again_when_replaced(model, moto_s3, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLLM_CACHE", str(tmp_path / "cache"))
    storage, prefix, opened, real_open = (
        Storage(moto_s3.access),
        f"{moto_s3.url}/adapters/a",
        [],
        Storage.open,
    )
    monkeypatch.setattr(Storage, "open", lambda self, path: opened.append(path) or real_open(self, path))

    def upload(fill):
        for file in make_adapter(tmp_path / "a", fill=fill).iterdir():
            storage.write(f"{prefix}/{file.name}", file.read_bytes())

    upload(1)
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(local_model, [prefix] * 4, [moto_s3.access] * 4))
    assert load(model, "a", root=f"{moto_s3.url}/adapters", access=moto_s3.access).folder == first
    assert len(opened) == 2
    upload(2)
    assert (
        fingerprint(local_model(prefix, moto_s3.access)) == fingerprint(tmp_path / "a") != fingerprint(first)
    )


def test_named_adapters_set_the_rank_and_have_their_own_fingerprints(tmp_path):
    first, second = make_adapter(tmp_path / "a"), make_adapter(tmp_path / "b", rank=9)
    found = inspect_adapters(LoRAConfig(str(first), column="c", adapters={"b": str(second)}), Access())
    assert found.max_rank == 16
    assert found.fingerprints == {"": fingerprint(first), "b": fingerprint(second)}
    assert inspect_adapters(LoRAConfig(column="c", root=str(tmp_path)), Access()).under_root.keys() == {
        "a",
        "b",
    }


def test_a_named_adapter_that_is_missing_is_refused_before_the_job(tmp_path):
    with pytest.raises(ConfigError, match=r"absent.*no adapter_config\.json"):
        inspect_adapters(LoRAConfig(str(tmp_path / "absent")), Access())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"width": 11}, "has another size here"),
        ({"layer": "model.layers.7.self_attn.q_proj"}, "this one has no model.layers.7"),
        ({"layer": "layers.0.self_attn.q_proj"}, "this one has no layers.0"),
        ({"rank": 16}, "Raise lora_config.max_lora_rank"),
        ({"r": 2}, "says rank 2"),
        ({"use_dora": True}, "cannot apply use_dora"),
        ({"alpha_pattern": {"q_proj": 3}}, "cannot apply alpha_pattern"),
        ({"peft_type": "IA3"}, "not that of a PEFT LoRA adapter"),
    ],
)
def test_an_unfit_adapter_never_reaches_the_engine(model, tmp_path, fault, reason):
    with pytest.raises(RowError, match=reason):
        load(model, make_adapter(tmp_path / "a", **fault))


def test_weights_that_are_cut_short_never_reach_the_engine(model, tmp_path):
    weights = make_adapter(tmp_path / "a") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(RowError, match="cut short"):
        load(model, tmp_path / "a")


def test_an_adapters_own_tokenizer_is_refused_unless_the_job_uses_it(model, tmp_path):
    write_tokenizer(adapter := make_adapter(tmp_path / "a"))
    assert load(model, adapter).folder == str(adapter)
    write_tokenizer(adapter, "<new>")
    with pytest.raises(RowError, match="tokenizer that differs"):
        load(model, adapter)
    assert load(model, adapter, vllm_kwargs={"tokenizer": str(adapter)})


def test_a_row_cannot_name_an_adapter_outside_the_root_or_the_list(model, tmp_path):
    outside = make_adapter(tmp_path / "outside")
    for name in ("../outside", outside):
        with pytest.raises(RowError, match="below lora_config"):
            load(model, name, root=str(tmp_path / "root"))
    with pytest.raises(RowError, match="Did you mean 'legal'"):
        load(model, "legl", adapters={"legal": str(outside)})
