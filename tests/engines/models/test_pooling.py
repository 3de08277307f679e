"""A model's own pooling, however sentence-transformers saved it."""

import json

import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from tests.support.engines import POOLING_OF_VERSION_6

NEW = POOLING_OF_VERSION_6["modules.json"]
OLD = [one | {"type": f"sentence_transformers.models.{one['type'].rpartition('.')[2]}"} for one in NEW]
MEAN = {"seq_pooling_type": "MEAN", "use_activation": True}


@pytest.fixture
def resolve(job):
    def resolve(modules, pooling, model_type="bert", **vllm_kwargs):
        (job.model.folder / "1_Pooling").mkdir(exist_ok=True)
        files = {"config.json": {"model_type": model_type}, "modules.json": modules}
        for name, content in (files | ({"1_Pooling/config.json": pooling} if pooling else {})).items():
            (job.model.folder / name).write_text(json.dumps(content))
        model = resolve_model(JobSpec.parse(job.settings(task="embed", vllm_kwargs=vllm_kwargs)), Access())
        encoder = model.encoder and (model.encoder.pooling, model.encoder.activation)
        return model.step.vllm_kwargs.get("pooler_config"), encoder

    return resolve


@pytest.mark.parametrize(
    ("modules", "pooling", "model_type", "told", "encoder"),
    [
        (OLD, {"pooling_mode_mean_tokens": True}, "bert", None, ("mean", "normalize")),
        (OLD, {"pooling_mode_mean_sqrt_len_tokens": True}, "bert", None, ("mean", "normalize")),
        (OLD, {"pooling_mode": "mean"}, "bert", MEAN, ("mean", "normalize")),
        (NEW, {"pooling_mode": "mean"}, "bert", MEAN, ("mean", "normalize")),
        (NEW, {"pooling_mode": ["mean"]}, "qwen3", MEAN, None),
        (
            NEW[:2],
            {"pooling_mode": "cls"},
            "bert",
            {"seq_pooling_type": "CLS", "use_activation": False},
            ("first", None),
        ),
        (NEW, {"pooling_mode": "cls"}, "bert", None, ("first", "normalize")),
        (NEW, {"pooling_mode": "lasttoken"}, "qwen3", None, None),
        (NEW, {"pooling_mode": "cls"}, "new", None, None),
        (NEW, {"pooling_mode": "lasttoken"}, "smollm3", MEAN | {"seq_pooling_type": "LAST"}, None),
    ],
)
def test_vllm_is_told_what_it_would_get_wrong_and_no_more(
    resolve, modules, pooling, model_type, told, encoder
):
    assert resolve(modules, pooling, model_type) == (told, encoder)


def test_the_users_pooler_config_wins(resolve):
    raw = {"use_activation": False}
    assert resolve(NEW, {"pooling_mode": "mean"}, pooler_config=raw) == (MEAN | raw, None)
    assert resolve(NEW, {"pooling_mode": "max"}, pooler_config=MEAN) == (MEAN, None)


@pytest.mark.parametrize(
    ("modules", "pooling", "cause"),
    [
        (OLD, None, "lacks 1_Pooling/config.json"),
        (OLD, {"pooling_mode_max_tokens": True}, "pools by max_tokens"),
        (
            OLD,
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True},
            "cls_token and mean_tokens",
        ),
        (NEW, {"pooling_mode": "weightedmean"}, "pools by weightedmean"),
        (NEW[:2], {"pooling_mode": "mean_sqrt_len_tokens"}, "pools by mean_sqrt"),
        ([*OLD, {"type": "sentence_transformers.models.LayerNorm"}], {"pooling_mode": "mean"}, "LayerNorm"),
        ([OLD[0], {"type": "sentence_transformers.models.CNN"}, OLD[1]], {"pooling_mode": "mean"}, "CNN"),
    ],
)
def test_a_vector_that_would_not_be_the_models_is_refused(resolve, modules, pooling, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve(modules, pooling)


@pytest.mark.parametrize("arguments", [{}, {"pooler_config": MEAN}])
def test_a_dense_layer_that_vllm_would_skip_is_refused_whoever_chose_the_pooling(resolve, arguments):
    dense = {"type": "sentence_transformers.base.modules.dense.Dense"}
    with pytest.raises(ConfigError, match="skip the dense layer"):
        resolve([*NEW, dense], {"pooling_mode": "mean"}, **arguments)
